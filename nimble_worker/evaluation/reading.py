"""Reads labelled rows: jobs with their `labels`, or any table with label columns."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from nimble_worker.batch.columns import TEXT_COLUMN, find_column, listed, quoted
from nimble_worker.batch.fields import Field
from nimble_worker.batch.row_jobs import RowJobs
from nimble_worker.batch.rows import as_text
from nimble_worker.batch.table import ReadOptions, Row, Table, open_table
from nimble_worker.core.calibration import set_digest
from nimble_worker.core.errors import InvalidJobError, NimbleError, SettingsError
from nimble_worker.core.job import Job, Question, job_from
from nimble_worker.core.own_questions import with_own_questions
from nimble_worker.core.question_sets import BUILT_IN
from nimble_worker.evaluation.graded import Source
from nimble_worker.evaluation.labels import BOOLEANS, LabelReader, fold_label, only_label, tags_in
from nimble_worker.evaluation.runs import Failure, Labelled, LabelledRow, counted, nothing_scored

TAGS_COLUMN = "tags"

_MAX_ERRORS_SHOWN = 5


@dataclass(frozen=True)
class DatasetOptions:
    """With `replace_questions`, `questions` are asked even of rows that hold their own.

    If they `are_the_models`, no one can add a label to them, so an unknown one is only its row's error.
    """

    questions: Sequence[Question] = ()
    replace_questions: bool = False
    text_columns: Sequence[str] = ()
    image_columns: Sequence[str] = ()
    label_columns: Sequence[str] = ()
    options: ReadOptions = field(default_factory=ReadOptions)
    tags_columns: Sequence[str] = ()
    are_the_models: bool = False

    @property
    def wanted_columns(self) -> list[str]:
        """No question that may be a tag: a row that lists several would pass for the header."""
        tags = [q for q in self.questions if q.kind == "noul" and (self.tags_columns or not q.instructions)]
        return [
            *(self.text_columns or [TEXT_COLUMN]),
            *self.image_columns,
            *(given.partition("=")[2] or given for given in self.label_columns),
            *(self.tags_columns or [TAGS_COLUMN] * bool(self.questions)),
            *(question.id for question in self.questions if question not in tags),
        ]


def read_labelled(sources: Sequence[str], dataset: DatasetOptions) -> Labelled:
    """Every label is checked here, before a model is loaded. Raises SettingsError."""
    labelled = Labelled()
    for source in dict.fromkeys(sources):
        with open_table(source, dataset.options, dataset.wanted_columns) as table:
            _FileReader(table, dataset, labelled).read()
    if not labelled.rows:
        if labelled.failures:
            raise nothing_scored(labelled.failures[0])
        raise SettingsError(f"no row of {', '.join(sources)} has a label")
    return labelled


class _FileReader:
    """Adds a file's rows to `labelled`. Gathers its unknown labels, so that one run shows them all."""

    def __init__(self, table: Table, dataset: DatasetOptions, labelled: Labelled) -> None:
        self._table, self._dataset, self._labelled = table, dataset, labelled
        self._rows_by_error: dict[str, list[tuple[str, int]]] = defaultdict(list)

    def read(self) -> None:
        table, dataset = self._table, self._dataset
        if not table.total:
            raise SettingsError(f"{table.name} has no rows")
        has_flags = (
            dataset.text_columns or dataset.image_columns or dataset.label_columns or dataset.tags_columns
        )
        if not has_flags and table.format in ("json", "jsonl") and {"state", "labels"} <= set(table.columns):
            self._require_one_text()
            keep_own = "questions" in table.columns and not dataset.replace_questions
            self._read_jobs(() if keep_own else dataset.questions)
        else:
            self._read_columns()
        if self._rows_by_error:
            raise unknown_labels(self._rows_by_error)
        if table.skipped:
            self._note(f"has {table.skipped}.")

    def _require_one_text(self) -> None:
        """A tracker's `state` is whether a ticket is open."""
        table = self._table
        text = None if "questions" in table.columns else table.find_field(TEXT_COLUMN)
        if text and any(text.cells(row) not in ([], [row.cells.get("state")]) for row in table.rows()):
            raise SettingsError(
                f'{table.name} has both "state" and {quoted(text.name)}, and either could be the text to '
                f"classify; give --text-column state or --text-column {text.name}"
            )

    def _read_jobs(self, questions: Sequence[Question]) -> None:
        readers_by_set: dict[str, dict[str, LabelReader]] = {}
        ignored: dict[str, None] = {}
        for row in self._table.rows():
            job, cells = _job_in(row, questions), []
            if isinstance(job, Job):
                if (digest := set_digest(job.questions)) not in readers_by_set:
                    readers_by_set[digest] = {q.id: LabelReader(q, typed=True) for q in job.questions}
                readers, given = readers_by_set[digest], row.cells.get("labels") or {}
                for key, value in given.items():
                    name = key if key in readers else find_column([n for n in readers if n not in given], key)
                    if name is not None:
                        cells.append((readers[name], value))
                    elif questions:
                        ignored[key] = None
                    else:
                        error = f"{quoted(key)} is labelled, but the row asks {listed(list(readers))}"
                        self._rows_by_error[error].append((self._table.name, row.number))
            labels, unknown = self._labels(row, cells, partial(_job_in, row, questions))
            self._add(row, unknown or job, labels, partial(_job_in, row, questions))
        if ignored:
            self._note(f"has labels for {listed(list(ignored))}, which the set does not ask.")

    def _read_columns(self) -> None:
        table, dataset = self._table, self._dataset
        if not dataset.questions:
            raise SettingsError(
                f"--questions is needed ({', '.join(BUILT_IN)}, or a file), unless each row of "
                f"{table.name} is a JSON object with state, questions and labels"
            )
        jobs = RowJobs(table, dataset.questions, dataset.text_columns, dataset.image_columns, logits=True)
        ids = [question.id for question in dataset.questions]
        columns, labelled_ids = LabelColumns.of(jobs, ids, dataset), set[str]()
        readers = {
            question.id: LabelReader(question, column=(only_label(its.labels(row)) for row in table.rows()))
            for question in dataset.questions
            if (its := columns.by_question.get(question.id))
        }
        self._labelled.notes += [*columns.notes, *(reader.note for reader in readers.values() if reader.note)]
        nouls = [each.id for each in dataset.questions if each.kind == "noul" and columns.tags]
        tags = {fold_label(name): name for name in nouls if name not in columns.by_question}
        self._labelled.tags.update(tags.values())
        other_tags: dict[str, str] = {}
        for row in table.rows():
            cells = [(readers[name], _cell_of(its, row)) for name, its in columns.by_question.items()]
            labels, unknown = self._labels(row, () if row.error else cells, partial(jobs.job, row))
            if columns.tags and not row.error:
                listed_tags = {fold_label(tag): tag for tag in tags_of(row, columns.tags)}
                labels |= {name: int(tag in listed_tags) for tag, name in tags.items()}
                other_tags |= {tag: text for tag, text in listed_tags.items() if tag not in tags}
            labelled_ids.update(labels)
            job = unknown or (jobs.job(row) if labels or row.error else None)
            self._add(row, job, labels, partial(jobs.job, row), jobs.image_names(row))
        if other_tags:
            self._note(f"has the tags {listed(list(other_tags.values()))}, which no question asks.")
        if missing := [name for name in ids if name not in labelled_ids]:
            self._note(
                f"has no labels for {listed(missing)}; --label-column or --tags-column names their column."
            )

    def _labels(
        self, row: Row, cells: Sequence[tuple[LabelReader, object]], make_job: Callable[[], Job | NimbleError]
    ) -> tuple[dict[str, int], NimbleError | None]:
        """And the row's own error, if it has one."""
        labels: dict[str, int] = {}
        for reader, value in cells:
            try:
                if (label := reader.read(value)) is not None:
                    labels[reader.question.id] = label
            except SettingsError as error:
                # A row of totals or units has no text, and what it has is no label to mend.
                if isinstance(job := make_job(), NimbleError):
                    return labels, job
                if self._dataset.are_the_models and reader.question in self._dataset.questions:
                    return labels, InvalidJobError(("labels",), str(error))
                self._rows_by_error[str(error)].append((self._table.name, row.number))
        return labels, None

    def _add(
        self,
        row: Row,
        job: Job | NimbleError | None,
        labels: dict[str, int],
        make_job: Callable[[], Job | NimbleError],
        image_names: Sequence[str] = (),
    ) -> None:
        if isinstance(job, NimbleError):
            self._labelled.failures.append(Failure.of(self._table.name, row.number, job))
        elif job and labels:
            source = Source.of(self._table.name, row.number, job, image_names)
            self._labelled.rows.append(LabelledRow(source, job.questions, labels, make_job))
        else:
            self._labelled.unlabelled += 1

    def _note(self, text: str) -> None:
        self._labelled.notes.append(f"{self._table.name} {text}")


def _job_in(row: Row, questions: Sequence[Question]) -> Job | NimbleError:
    if not isinstance(row.cells.get("labels"), dict | None):
        return InvalidJobError(("labels",), "must be an object that maps questions' ids to labels")
    if row.error:
        return InvalidJobError(("row",), row.error)
    document = {**row.cells, "labels": None, "model": None, "logits": True}
    if questions:
        # They are not checked again, as a model's own may have more options than a job can list.
        document |= {"questions": None, "threshold": None}
    try:
        return with_own_questions(job_from(document), questions)
    except InvalidJobError as error:
        return error


def unknown_labels(rows_by_error: Mapping[str, Sequence[tuple[str, int]]]) -> SettingsError:
    """Each error has the files and numbers of its rows."""
    lines = [
        f"{rows[0][0]}, row {rows[0][1]}" + f" and {len(rows) - 1:,} more" * (len(rows) > 1) + f": {error}"
        for error, rows in rows_by_error.items()
    ]
    if (more := len(lines) - _MAX_ERRORS_SHOWN) > 0:
        lines[_MAX_ERRORS_SHOWN:] = [f"and {counted(more, 'other unknown label')}"]
    return SettingsError("\n".join([*lines, "Mend each, or leave it blank for no label."]))


@dataclass(frozen=True)
class LabelColumns:
    by_question: dict[str, Field]
    tags: list[Field]
    notes: list[str]

    @classmethod
    def of(cls, jobs: RowJobs, ids: list[str], dataset: DatasetOptions) -> "LabelColumns":
        """A question that no flag names takes the column of its own name, if there is one."""
        table, columns = jobs.table, dict[str, Field]()
        tags = [table.field(name, "--tags-column") for name in dataset.tags_columns]
        for flag in dataset.label_columns:
            name, equals, column = flag.partition("=")
            question = find_column(ids, name.strip()) or (ids[0] if len(ids) == 1 and not equals else None)
            if question is None:
                raise SettingsError(
                    f"--label-column: {quoted(name)} is not a question; "
                    f"write QUESTION=COLUMN, with one of {listed(ids)}"
                )
            columns[question] = table.field(column if equals else name, "--label-column")
        nouls = {question.id: question for question in dataset.questions if question.kind == "noul"}
        if not tags and (found := table.find_field(TAGS_COLUMN)):
            bare = [question for question in nouls.values() if not question.instructions]
            tags = [found] if _asked_tags(table, [found], bare) else []
        as_tags = _asked_tags(table, tags, dataset.questions)
        for name in ids:
            is_open = name not in columns and name not in as_tags
            if is_open and (found := table.find_field(name)) and found not in columns.values():
                # A tag such as "date" may be named like a column, and be on no row of this file.
                if not (tags and name in nouls):
                    columns[name] = found
                elif _is_yes_or_no(table, found):
                    raise SettingsError(
                        f"{quoted(name)} may be a tag, or the column of that name in {table.name}; give "
                        f"--label-column {quoted(name)} for the column, "
                        f"or --label-column {quoted(name + '=' + tags[0].name)} for the tag"
                    )
        columns = {name: its for name, its in columns.items() if not (its in tags and name in nouls)}
        if not (columns or tags) and len(ids) == 1 and (found := table.find_field("label")):
            columns[ids[0]] = found
        if not (columns or tags) and (found := table.find_field(TAGS_COLUMN)):
            tags = [found] if _asked_tags(table, [found], dataset.questions) else []
        if not (columns or tags):
            columns = {name: found for name in ids if (found := table.find_field(f"labels.{name}"))}
        if not (columns or tags):
            raise SettingsError(
                f"{table.name} has no column named after a question ({listed(ids)}); its columns are "
                f"{listed(table.columns)}. Name the labels with --label-column QUESTION=COLUMN, "
                "or --tags-column"
            )
        if both := {its.name for its in [*columns.values(), *tags]} & set(jobs.text_columns.values()):
            raise SettingsError(
                f"the column {quoted(min(both))} is both a label and part of the text to classify"
            )
        notes = []
        for asked in dataset.questions:
            if (found := columns.get(asked.id)) and _is_labelled_by_number(asked, found.classes):
                columns[asked.id] = replace(found, classes=())
                notes.append(f"{asked.id}: the classes {listed(found.classes)} are read as 0, 1 and so on.")
        return cls(columns, tags, notes)


def tags_of(row: Row, fields: Sequence[Field]) -> list[str]:
    return [tag for its in fields for cell in its.labels(row) for tag in tags_in(cell)]


def _cell_of(labels: Field, row: Row) -> object:
    cells = labels.labels(row)
    return cells[0] if len(cells) == 1 else only_label(cells)


def _is_labelled_by_number(question: Question, classes: Sequence[str]) -> bool:
    """Whether the numbers are the question's own labels, as 0 and 1 are a noul's, and no name is."""
    if len(classes) != len(question.options) or fold_label(classes[0]) == fold_label(question.id):
        return False
    reader = LabelReader(question)
    numbers = map(str, range(len(classes)))
    return (
        question.kind != "score" and all(map(reader.knows, numbers)) and not any(map(reader.knows, classes))
    )


def _is_yes_or_no(table: Table, column: Field) -> bool:
    """Mostly, so that a slip in one cell does not make a tag of it."""
    cells = [fold_label(as_text(cell)) for row in table.rows() for cell in column.labels(row)]
    return 2 * sum(cell in words for cell in cells for words in BOOLEANS) > len(cells)


def _asked_tags(table: Table, fields: Sequence[Field], questions: Sequence[Question]) -> set[str]:
    """The ids of the yes or no questions that some row has as a tag."""
    rows = table.rows() if fields and questions else ()
    met = {fold_label(tag) for row in rows for tag in tags_of(row, fields)}
    return {
        question.id for question in questions if question.kind == "noul" and fold_label(question.id) in met
    }
