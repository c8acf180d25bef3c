"""Chooses how a run's rows are written."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from nimble_worker.batch.columns import quoted
from nimble_worker.batch.row_jobs import RowJobs
from nimble_worker.batch.row_results import Flat, RowResult, flat_columns, output_names
from nimble_worker.batch.table import BINARY_FORMATS, Table, require_library
from nimble_worker.batch.writers.lines import Delimited, Journal, JsonLines
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.logs import log
from nimble_worker.core.scorer import ModelInfo

OUTPUT_FORMATS = ("jsonl", "csv", "tsv", "xlsx", "parquet")


def format_name(given: str | None, path: Path | None) -> str:
    """`path` is None for a stream."""
    name = given or (path.suffix.lower().removeprefix(".").replace("ndjson", "jsonl") if path else "jsonl")
    if name not in OUTPUT_FORMATS:
        known = ", ".join(OUTPUT_FORMATS)
        if given:
            raise SettingsError(f"--output-format: expected one of {known}")
        raise SettingsError(f"--output: end its name in one of {known}, or give --output-format")
    if name in BINARY_FORMATS and path is None:
        raise SettingsError(f"{name} is written only to a file; name one with --output")
    require_library(name)
    return name


class OutputFormat:
    """`lines` writes the output itself, or the journal that `build` makes it from.

    Made before the model is known, it refuses what it can; `for_model` then has the final columns.
    """

    def __init__(self, name: str, jobs: RowJobs, model: ModelInfo | None = None, *, to_file: bool) -> None:
        self.name, self._jobs, self._to_file = name, jobs, to_file
        self.questions = jobs.answered_by(model.questions) if model else jobs.questions
        self.is_built_at_the_end = name in BINARY_FORMATS
        self._added = flat_columns(self.questions, is_trained=bool(model and model.fingerprint.head))
        if jobs.logits and name != "jsonl":
            raise SettingsError("--logits needs JSON Lines as the output")
        columns = jobs.table.columns
        self.lines: JsonLines | Delimited
        if self.is_built_at_the_end:
            self.lines = Journal(output_names(columns, self._added))
        elif name == "jsonl":
            self.lines = JsonLines(output_names(columns, RowResult.model_fields))
        else:
            with_bom = to_file and _is_from_a_spreadsheet(jobs.table)
            delimiter = "," if name == "csv" else "\t"
            self.lines = Delimited(columns, self._added, self.questions, delimiter, with_bom=with_bom)
        if name == "xlsx":
            from nimble_worker.batch.writers.excel import check_fits

            check_fits(jobs.table, len(self._added))

    def for_model(self, model: ModelInfo) -> "OutputFormat":
        if self.questions and not model.questions:
            return self
        return OutputFormat(self.name, self._jobs, model, to_file=self._to_file)

    def warn_of_renamed_columns(self) -> None:
        for column, renamed in self.lines.names.items():
            if renamed != column:
                log.warning(f"the input's column {quoted(column)} is written as {quoted(renamed)}")

    def build(self, file: IO[bytes], journal: IO[bytes]) -> None:
        if self.name == "xlsx":
            from nimble_worker.batch.writers.excel import write
        else:
            from nimble_worker.batch.writers.parquet import write
        write(file, self._jobs.table, self.lines.names, self._added, map(Journal.read_record, journal))

    def read_built(self, source: IO[bytes]) -> Iterator[Flat]:
        if self.name == "xlsx":
            from nimble_worker.batch.patchers.excel import read
        else:
            from nimble_worker.batch.patchers.parquet import read
        return read(source, self._added)

    def patch_built(self, source: IO[bytes], file: IO[bytes], results: Mapping[int, RowResult]) -> None:
        if self.name == "xlsx":
            from nimble_worker.batch.patchers.excel import patch
        else:
            from nimble_worker.batch.patchers.parquet import patch
        patch(source, file, self._added, {place: result.flat() for place, result in results.items()})


def _is_from_a_spreadsheet(table: Table) -> bool:
    return table.format == "xlsx" or (
        table.format != "parquet" and table.file.encoding not in ("utf-8", "ascii")
    )
