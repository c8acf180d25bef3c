"""Every row is answered, given an error or listed as skipped, and the summary's counts add up."""

import json
import random
import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nimble_worker.core.job import questions_from
from nimble_worker.evaluation.reading import DatasetOptions, read_labelled
from nimble_worker.training.reading import open_dataset
from tests.batch.rig import QUESTIONS, as_csv, workbook

HEADER = ["id", "text", "team"]
WORDS = ["late", "charged", "text", "team", "a,", "b;", "c|", '"so"', "5'", "é", "\\", "12", "up\ndown"]


@dataclass(frozen=True)
class Line:
    """One with a `text` must be answered for it; any other must not be answered."""

    cells: list[str]
    text: str | None = None


def draw_lines(draw, kind):
    def ticket(number):
        text = " ".join(["It is", *draw.choices(WORDS, k=draw.randint(1, 5)), "again"])
        return [f"T-{number}", text, draw.choice(["billing", "-other", ""])]

    first = [*ticket(0)[:2], "billing"]
    lines = [Line(first, first[1])]
    for number in range(1, draw.choice([2, 8, 70])):
        key, text, team = cells = ticket(number)
        forms = [[Line(cells, text)]] * 4 + [[Line(["", "", ""])], [Line([key, "", team])]]
        if kind in ("csv", "tsv", "xlsx"):
            forms += [[Line([key, text], text)], [Line(HEADER)]]
        if kind in ("csv", "tsv"):
            forms += [[Line([key, "Hello", " you", "billing"])]]
            forms += [[Line([key, "Good day"]), Line(["it is late", "billing"])]]
        lines += draw.choice(forms)
    return lines


def write(folder, kind, titles, lines):
    path, rows = folder / f"in.{kind}", [line.cells for line in lines]
    if kind == "xlsx":
        workbook(path, Sheet=[*titles, HEADER, *rows])
    elif kind in ("csv", "tsv"):
        path.write_bytes(as_csv([*titles, HEADER, *rows], delimiter="," if kind == "csv" else "\t").encode())
    else:
        records = [dict(zip(HEADER, row, strict=True)) for row in rows]
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(records), path)
        else:
            path.write_text(json.dumps(records) if kind == "json" else "\n".join(map(json.dumps, records)))
    return path


@pytest.mark.parametrize("kind", ["csv", "tsv", "xlsx", "json", "jsonl", "parquet"])
def test_each_row_is_answered_for_its_own_text_or_accounted_for(batch, tmp_path, kind):
    for seed in range(10):
        draw = random.Random(seed)
        lines = draw_lines(draw, kind)
        titles = [["Requests of May"], ["Made by", "Support"]] if kind in ("csv", "tsv", "xlsx") else []
        titles = titles[: draw.randint(0, 2)]
        path = write(tmp_path, kind, titles, lines)
        filled = [line for line in lines if any(line.cells)]
        texts = [line.text for line in lines if line.text]

        batch.scorer.jobs.clear()
        done = batch(path)
        assert [job.state for job in batch.scorer.jobs] == texts, seed
        assert [(row["id"], "answers" in row, "error" in row) for row in done.rows] == [
            (line.cells[0], bool(line.text), not line.text) for line in filled
        ], seed
        summary = re.search(r"\d+ rows? answered.*", done.stderr)[0]
        counts = {what: int(n) for n, what in re.findall(r"(\d+) (?:rows? )?([a-z ]+)", summary)}
        expected = {
            "answered": len(texts),
            "failed": len(filled) - len(texts),
            "skipped as blank": len(lines) - len(filled),
            "skipped above the header": len(titles),
        }
        assert counts == {what: count for what, count in expected.items() if count}, seed
        assert done.status == (3 if expected["failed"] else 0)

        options = DatasetOptions(questions_from({"team": QUESTIONS["team"]}))
        labelled = [line.text for line in lines if line.text and any(line.cells[2:])]
        graded = read_labelled([str(path)], options)
        assert [row.job().state for row in graded.rows] == labelled, seed
        assert len(graded.rows) + len(graded.failures) + graded.unlabelled == len(filled), seed
        skipped = re.findall(r"(\d+) rows? skipped", " ".join(graded.notes))
        assert sum(map(int, skipped)) == len(titles) + len(lines) - len(filled), seed
        with open_dataset([str(path)], options) as taught:
            assert len(taught.examples) == len(labelled), seed
            assert len(taught.examples) + len(taught.failures) + len(taught.unlabelled) == len(filled), seed
