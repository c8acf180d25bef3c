"""Reads the rows to train on. Only their labels and the start of their texts stay in memory."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from nimble_worker.batch.columns import folded, listed, quoted
from nimble_worker.batch.fields import Field
from nimble_worker.batch.row_jobs import IMAGE_COLUMN, RowJobs
from nimble_worker.batch.rows import NoValue, Row, as_text, clipped
from nimble_worker.batch.table import Table, open_table
from nimble_worker.core.errors import InvalidJobError, NimbleError, SettingsError
from nimble_worker.core.job import MAX_OPTIONS, Job
from nimble_worker.core.logs import log
from nimble_worker.evaluation.graded import MAX_TEXT_LENGTH, Source
from nimble_worker.evaluation.labels import SEVERAL_LABELS, fold_label, only_label, tags_in
from nimble_worker.evaluation.reading import TAGS_COLUMN, DatasetOptions, LabelColumns
from nimble_worker.evaluation.runs import Failure
from nimble_worker.training.duplicates import cores_of
from nimble_worker.training.labelling import Example

_LABEL_COLUMN = "label"


@dataclass
class Dataset:
    """Every row read is in `examples` or `failures`, or is one of the `unlabelled`."""

    files: list[RowJobs]
    names: Sequence[str]
    examples: list[Example]
    failures: list[Failure]
    unlabelled: list[Source]
    warnings: list[tuple[str, Source]] = field(default_factory=list)

    @property
    def has_images(self) -> bool:
        return bool(self.files[0].image_columns)

    def distinct_jobs(self) -> Iterator[tuple[bytes, Job | NimbleError]]:
        """The files are read again, for one job of each `Example.key`."""
        sources = {example.key: example.source for example in self.examples}
        keys = {(source.file, source.row): key for key, source in sources.items()}
        for jobs in self.files:
            for row in jobs.table.rows():
                if key := keys.get((jobs.table.name, row.number)):
                    yield key, jobs.job(row)


@contextmanager
def open_dataset(sources: Sequence[str], options: DatasetOptions) -> Iterator[Dataset]:
    """The first file decides the columns that no flag names. Raises SettingsError."""
    with ExitStack() as stack:
        wanted = options.wanted_columns + [IMAGE_COLUMN] * (
            not (options.text_columns or options.image_columns)
        )
        if options.image_columns and not options.text_columns:
            # An encoder reads one or the other, so a column `text` is not taken unasked.
            options = replace(options, options=replace(options.options, no_text=True))
        tables = [stack.enter_context(open_table(s, options.options, wanted)) for s in dict.fromkeys(sources)]
        if empty := next((table for table in tables if not table.total), None):
            raise SettingsError(f"{empty.name} has no rows")
        options = _with_columns(tables[0], options)
        files = [RowJobs(table, (), options.text_columns, options.image_columns) for table in tables]
        columns = [_label_columns(jobs, options) for jobs in files]
        names = list(dict.fromkeys(name for each in columns for name in each.by_question))
        dataset = Dataset(files, names, [], [], [])
        for jobs, its in zip(files, columns, strict=True):
            for note in its.notes:
                log.warning(note)
            if jobs.table.skipped:
                log.info(f"{jobs.table.name} has {jobs.table.skipped}")
            for row in jobs.table.rows():
                _add(dataset, jobs, its, row)
        # In an order that owes nothing to the file's, so that sorting an export changes no answer.
        dataset.examples.sort(key=lambda each: (each.key, *each.labels.values(), *(each.tags or ())))
        yield dataset


def _with_columns(table: Table, options: DatasetOptions) -> DatasetOptions:
    jobs = RowJobs(table, (), options.text_columns, options.image_columns)
    if jobs.text_columns and jobs.image_columns:
        raise SettingsError(
            f"{table.name} has text ({listed([*jobs.text_columns.values()])}) and images, and an encoder "
            "reads one or the other; give --text-column or --image-column, not both"
        )
    if options.questions or options.label_columns or options.tags_columns:
        return options
    found = table.find_field(_LABEL_COLUMN)
    inputs = [table.field(name, "") for name in (*jobs.text_columns, *jobs.image_columns)]
    likely = [found.name] if found else _likely_labels(table, {c for its in inputs for c in its.columns})
    if len(likely) != 1:
        hint = f"; of those, {listed(likely)} look like labels" if likely else ""
        raise SettingsError(
            f"name the labels with --label-column or --tags-column: {table.name} has the columns "
            f"{listed(table.columns)}{hint}"
        )
    log.info(f"the labels are taken from the column {quoted(likely[0])}; --label-column names another")
    if folded(likely[0]) == TAGS_COLUMN:
        return replace(options, tags_columns=likely)
    return replace(options, label_columns=[f"{likely[0].replace('=', ' ')}={likely[0]}"])


def _likely_labels(table: Table, inputs: set[str]) -> list[str]:
    """The columns whose values repeat, and one of tags."""
    values = {column: Counter[str]() for column in table.columns if column not in inputs}
    for row in table.rows():
        for column, seen in values.items():
            if len(seen) <= MAX_OPTIONS and (label := fold_label(as_text(row.cells.get(column))[:200])):
                seen[label] += 1
    return [
        column
        for column, seen in values.items()
        if 2 <= len(seen) <= min(MAX_OPTIONS, seen.total() / 2) or folded(column) == TAGS_COLUMN
    ]


def _label_columns(jobs: RowJobs, options: DatasetOptions) -> LabelColumns:
    """Without a question set, each flag makes a question."""
    flagged = [flag.partition("=")[0].strip() for flag in options.label_columns]
    if not options.questions and (len(set(flagged)) < len(flagged) or "" in flagged):
        raise SettingsError("--label-column: each needs a name of its own, as COLUMN or QUESTION=COLUMN")
    return LabelColumns.of(jobs, [question.id for question in options.questions] or flagged, options)


def _add(dataset: Dataset, jobs: RowJobs, columns: LabelColumns, row: Row) -> None:
    file = jobs.table.name
    try:
        labels = {} if row.error else _labels(row, columns.by_question)
        tags = [tag for its in columns.tags for cell in _cells(row, its) for tag in tags_in(cell)]
        if not (labels or columns.tags or row.error):
            dataset.unlabelled.append(Source(file, row.number, "", "", ""))
            return
        if isinstance(job := jobs.job(row), NimbleError):
            raise job
    except NimbleError as error:
        dataset.failures.append(Failure.of(file, row.number, error))
        return
    source = Source.of(file, row.number, job, jobs.image_names(row))
    # The hash of a text is blind to case and spacing, and an encoder is not.
    key = hashlib.sha256(f"{source.text_hash}{as_text(job.state)}".encode()).digest()[:16]
    source = replace(source, text=clipped(source.text, MAX_TEXT_LENGTH))
    dataset.examples.append(
        Example(
            source,
            key,
            labels,
            tuple(map(sys.intern, tags)) if columns.tags else None,
            cores_of(as_text(job.state)),
        )
    )


def _labels(row: Row, fields: Mapping[str, Field]) -> dict[str, str]:
    labels = {}
    for name, its in fields.items():
        if isinstance(label := only_label(_cells(row, its)), list | dict):
            nested = f"is an object; name a key in it, as in --label-column {name}={its.name}.KEY"
            raise InvalidJobError(its.path, SEVERAL_LABELS if isinstance(label, list) else nested)
        if fold_label(text := as_text(label)):
            labels[name] = sys.intern(text)
    return labels


def _cells(row: Row, labels: Field) -> list[object]:
    if any(isinstance(cell, NoValue) for cell in labels.cells(row)):
        raise InvalidJobError(labels.path, "holds an error, or a formula that was never calculated")
    return labels.labels(row)
