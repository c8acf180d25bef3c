"""A scorer whose answers can be worked out by hand, and the files that the tests share."""

import csv
import io

import openpyxl

from nimble_worker.batch.row_jobs import RowJobs
from nimble_worker.batch.table import ReadOptions, open_table
from nimble_worker.core.errors import PromptTooLongError
from nimble_worker.core.result import ChoiceAnswer, Fingerprint, NoulAnswer, Result, ScoreAnswer, Usage
from nimble_worker.core.scorer import Health, ModelInfo

QUESTIONS = {
    "team": {"type": "choice", "criteria": ["billing", "-other"], "threshold": 0.6},
    "long": {"type": "noul"},
    "mood": {"type": "score", "criteria": ["calm", "cross"]},
}
HEADER = ["id", "text", "team"]
TICKETS = [
    ["007", "I was charged twice, “café”", "billing"],
    ["008", 'Two lines; one\n"quoted"', ""],
    ["009", "Größe", "sales"],
]


class InstantScorer:
    """A text is billing's if it has "charged", and long from 10 characters. `faults` strike once each."""

    capacity = 2

    def __init__(self, name="instant"):
        self.name, self.jobs, self.faults = name, [], {}
        self.fingerprint = Fingerprint(**dict.fromkeys(Fingerprint.model_fields, "x") | {"weights": name})

    async def score(self, job):
        self.jobs.append(job)
        text = str(job.state)
        if text in self.faults:
            raise self.faults.pop(text)
        if len(text) > 1000:
            raise PromptTooLongError(["state"], "is too long; the limit is 1000")
        usage = Usage(input_tokens=len(text))
        return Result(model=self.name, answers=_answers(text), usage=usage, fingerprint=self.fingerprint)

    async def health(self):
        return Health([ModelInfo(self.name, self.fingerprint)])


def _answers(text):
    billing = 0.875 if "charged" in text else 0.25
    return {
        "team": ChoiceAnswer(
            choice="billing" if billing > 0.5 else "-other",
            confidence=abs(2 * billing - 1),
            probabilities={"billing": billing, "-other": 1 - billing},
            review=abs(2 * billing - 1) < 0.6,
        ),
        "long": NoulAnswer(noul=0.75 if len(text) >= 10 else 0.125),
        "mood": ScoreAnswer(score=0.75, confidence=0.5, legend={}, probabilities={"0": 0.25, "1": 0.75}),
    }


def as_csv(rows=(HEADER, *TICKETS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def workbook(path, **sheets):
    """A cell may be a value, or a value and its number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for y, row in enumerate(rows, start=1):
            for x, value in enumerate(row, start=1):
                value, pattern = value if isinstance(value, tuple) else (value, None)
                cell = sheet.cell(y, x, value)
                cell.number_format = pattern or cell.number_format
    book.save(path)
    return path


def read(path, *text_columns, **options):
    """Each row's cells, and its state or the words of its error."""
    with open_table(path, ReadOptions(**options), text_columns) as table:
        jobs = RowJobs(table, [], text_columns)
        return [(row.cells, str(job) if isinstance(job, Exception) else job.state) for row, job in jobs]
