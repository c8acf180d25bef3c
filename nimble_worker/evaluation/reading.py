"""Reads labelled rows: jobs with their `labels`, or any table with label columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from nimble_worker.batch.columns import TEXT_COLUMN, find_column, listed, quoted
from nimble_worker.batch.row_jobs import RowJobs
from nimble_worker.batch.table import ReadOptions, Row, Table, open_table
from nimble_worker.core.errors import InvalidJobError, NimbleError, SettingsError
from nimble_worker.core.job import Job, Question, job_from
from nimble_worker.core.question_sets import BUILT_IN
from nimble_worker.evaluation.graded import Source
from nimble_worker.evaluation.labels import LabelReader
from nimble_worker.evaluation.runs import Failure, Labelled, LabelledRow, counted, nothing_scored

_FAULTS_SHOWN = 5

_MakeJob = Callable[[], Job | NimbleError]


@dataclass(frozen=True)
class DatasetOptions:
    """With `replace_questions`, `questions` are asked even of rows that hold their own."""

    questions: Sequence[Question] = ()
    replace_questions: bool = False
    text_columns: Sequence[str] = ()
    image_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()
    options: ReadOptions = field(default_factory=ReadOptions)


def read_labelled(sources: Sequence[str], reading: DatasetOptions) -> Labelled:
    """Every label is checked here, before a model is loaded. Raises SettingsError."""
    labelled = Labelled()
    wanted = [
        *(reading.text_columns or [TEXT_COLUMN]),
        *reading.image_columns,
        *(given.partition("=")[2] or given for given in reading.label_columns),
        *(question.id for question in reading.questions),
    ]
    for source in dict.fromkeys(sources):
        with open_table(source, reading.options, wanted) as table:
            if not table.total:
                raise SettingsError(f"{table.name} has no rows")
            if _holds_jobs(table, reading):
                keep_own = "questions" in table.columns and not reading.replace_questions
                _read_jobs(table, () if keep_own else reading.questions, labelled)
            else:
                _read_table(table, reading, labelled)
    if not labelled.rows:
        if labelled.failures:
            raise nothing_scored(labelled.failures[0])
        raise SettingsError(f"no row of {', '.join(sources)} has a label")
    return labelled


def _holds_jobs(table: Table, reading: DatasetOptions) -> bool:
    told = reading.text_columns or reading.image_columns or reading.label_columns
    return not told and table.format in ("json", "jsonl") and {"state", "labels"} <= set(table.columns)


def _read_jobs(table: Table, questions: Sequence[Question], labelled: Labelled) -> None:
    readers: dict[tuple[str, str], LabelReader] = {}
    labels, ignored = _Labels(table.name), dict[str, None]()
    for row in table.rows():
        make_job = partial(_job_in, row, questions)
        job, given = make_job(), row.cells.get("labels")
        given = {} if given is None else given
        if not isinstance(given, dict):
            job = InvalidJobError(("labels",), "must be an object that maps questions' ids to labels")
        if not isinstance(job, Job):
            labelled.failures.append(Failure.of(table.name, row.number, job))
            continue
        asked, source = (
            {question.id: question for question in job.questions},
            Source.of(table.name, row.number, job),
        )
        cells = []
        for written, value in given.items():
            name = written if written in asked else find_column([n for n in asked if n not in given], written)
            if name is not None:
                if (key := (source.question_set, name)) not in readers:
                    readers[key] = LabelReader(asked[name], typed=True)
                cells.append((name, readers[key], value))
            elif questions:
                ignored[written] = None
            else:
                labels.refuse(row, f"{quoted(written)} is labelled, but the row asks {listed(list(asked))}")
        _keep(labelled, source, job, labels.read(row, cells), make_job)
    labels.check()
    if ignored:
        labelled.notes.append(
            f"{table.name} has labels for {listed(list(ignored))}, which the set does not ask."
        )


def _job_in(row: Row, questions: Sequence[Question]) -> Job | NimbleError:
    if row.error:
        return InvalidJobError(("row",), row.error)
    document = {**row.cells, "labels": None, "model": None, "logits": True}
    if questions:
        document["questions"] = {question.id: question.to_document() for question in questions}
    try:
        return job_from(document)
    except InvalidJobError as error:
        return error


def _read_table(table: Table, reading: DatasetOptions, labelled: Labelled) -> None:
    if not reading.questions:
        raise SettingsError(
            f"--questions is needed ({', '.join(BUILT_IN)}, or a file), unless each row of "
            f"{table.name} is a JSON object with state, questions and labels"
        )
    jobs = RowJobs(table, reading.questions, reading.text_columns, reading.image_columns, logits=True)
    columns = _label_columns(table, reading)
    if shown := set(columns.values()) & set(jobs.text_columns.values()):
        raise SettingsError(
            f"the column {quoted(min(shown))} is both a label and part of the text to classify"
        )
    readers = {question.id: LabelReader(question) for question in reading.questions}
    labels, labelled_ids = _Labels(table.name), set[str]()
    for row in table.rows():
        cells = [(name, readers[name], row.cells.get(column)) for name, column in columns.items()]
        places = {} if row.error else labels.read(row, cells)
        if not places and not row.error:
            labelled.unlabelled += 1
            continue
        labelled_ids.update(places)
        if isinstance(job := jobs.job(row), Job):
            paths = (row.cells.get(column) for column in jobs.image_columns)
            source = Source.of(table.name, row.number, job, [p for p in paths if p and isinstance(p, str)])
            _keep(labelled, source, job, places, partial(jobs.job, row))
        else:
            labelled.failures.append(Failure.of(table.name, row.number, job))
    labels.check()
    if missing := [name for name in readers if name not in labelled_ids]:
        labelled.notes.append(
            f"{table.name} has no labels for {listed(missing)}; --label-column names a question's column."
        )


def _label_columns(table: Table, reading: DatasetOptions) -> dict[str, str]:
    """By question id. A question that no flag names takes the column of its own name, if there is one."""
    ids = [question.id for question in reading.questions]
    columns = dict(_named_columns(table, ids, reading.label_columns))
    for name in ids:
        if name not in columns and (found := table.find(name)) and found not in columns.values():
            columns[name] = found
    if not columns and len(ids) == 1 and (found := table.find("label")):
        columns[ids[0]] = found
    if not columns:
        raise SettingsError(
            f"{table.name} has no column named after a question ({listed(ids)}); its columns are "
            f"{listed(table.columns)}. Name the labels with --label-column QUESTION=COLUMN"
        )
    return columns


def _named_columns(table: Table, ids: list[str], flags: Sequence[str]) -> Iterator[tuple[str, str]]:
    for flag in flags:
        name, equals, column = flag.partition("=")
        question = find_column(ids, name.strip()) or (ids[0] if len(ids) == 1 and not equals else None)
        if question is None:
            raise SettingsError(
                f"--label-column: {quoted(name)} is not a question; "
                f"write QUESTION=COLUMN, with one of {listed(ids)}"
            )
        yield question, table.column(column if equals else name, "--label-column")


def _keep(labelled: Labelled, source: Source, job: Job, places: Mapping[str, int], make: _MakeJob) -> None:
    if places:
        labelled.rows.append(LabelledRow(source, job.questions, places, make))
    else:
        labelled.unlabelled += 1


class _Labels:
    """Gathers a file's unknown labels, so that one run shows what there is to mend."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._faults: dict[str, list[int]] = {}

    def read(self, row: Row, cells: Sequence[tuple[str, LabelReader, object]]) -> dict[str, int]:
        places = {}
        for name, reader, value in cells:
            try:
                if (place := reader.read(value)) is not None:
                    places[name] = place
            except SettingsError as error:
                self.refuse(row, str(error))
        return places

    def refuse(self, row: Row, fault: str) -> None:
        self._faults.setdefault(fault, []).append(row.number)

    def check(self) -> None:
        lines = [
            f"{self._file}, row {rows[0]}" + f" and {len(rows) - 1:,} more" * (len(rows) > 1) + f": {fault}"
            for fault, rows in self._faults.items()
        ]
        if len(lines) > _FAULTS_SHOWN:
            lines[_FAULTS_SHOWN:] = [f"and {counted(len(lines) - _FAULTS_SHOWN, 'other unknown label')}"]
        if lines:
            raise SettingsError("\n".join([*lines, "Mend each, or leave it blank for no label."]))
