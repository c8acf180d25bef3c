"""Makes a job of a row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nimble_worker.batch.columns import TEXT_COLUMN, quoted
from nimble_worker.batch.fields import Field
from nimble_worker.batch.rows import NoValue, Row, as_json, as_text, is_blank
from nimble_worker.batch.table import Table
from nimble_worker.core.errors import InvalidJobError, NimbleError, SettingsError
from nimble_worker.core.images import Image, ImageFile, from_base64, local_images
from nimble_worker.core.job import Content, Job, Question, with_threshold
from nimble_worker.core.logs import log
from nimble_worker.core.own_questions import with_own_questions
from nimble_worker.core.strict_json import plain_json
from nimble_worker.core.text_files import user_path

IMAGE_COLUMN = "image"


class RowJobs:
    """One text column is the state. Several make it an object, under the names as they were asked for.

    With no column named, it is `text`, or else `image`. An image's path is relative to the table's file.
    Without `questions`, the model's own are asked.
    """

    def __init__(
        self,
        table: Table,
        questions: Sequence[Question],
        text_columns: Sequence[str] = (),
        image_columns: Sequence[str] = (),
        *,
        logits: bool = False,
        threshold: float | None = None,
    ) -> None:
        self.table, self.questions, self.logits = table, with_threshold(questions, threshold), logits
        self.threshold = None if questions else threshold
        if table.options.no_text and text_columns:
            raise SettingsError("give --text-column or --no-text, not both")
        has_text = not table.options.no_text and table.find(TEXT_COLUMN)
        if not (text_columns or image_columns or has_text) and (
            table.options.no_text or table.find(IMAGE_COLUMN)
        ):
            image_columns = [IMAGE_COLUMN]
        if not text_columns and (not image_columns or has_text):
            text_columns = [TEXT_COLUMN]
        self._texts = {name: table.field(name, "--text-column") for name in text_columns}
        self._pictures = [table.field(name, "--image-column") for name in image_columns]
        self.text_columns = {name: field.name for name, field in self._texts.items()}
        self.image_columns = [field.name for field in self._pictures]
        if table.total == 1 and table.options.records is None:
            self._warn_of_a_list(next(table.rows()))
        self._folder = table.file.path.parent if table.file.path else Path()

    def __iter__(self) -> Iterator[tuple[Row, Job | NimbleError]]:
        """What `score_in_order` takes."""
        return ((row, self.job(row)) for row in self.table.rows())

    def answered_by(self, own: Sequence[Question]) -> tuple[Question, ...]:
        """What a model with these of its own will answer. Refuses once what every row would meet."""
        questions = with_own_questions(Job("", self.questions), own).questions
        if self.threshold is None:
            return questions
        return tuple(replace(question, threshold=self.threshold) for question in questions)

    def job(self, row: Row) -> Job | NimbleError:
        """The row's job, or why it has none."""
        try:
            if row.error:
                raise InvalidJobError(("row",), row.error)
            images = self._images(row)
            state = self._state(row)
            if not state and not images:
                empty = next(iter([*self.text_columns.values(), *self.image_columns]))
                raise InvalidJobError((empty,), "is blank, so there is nothing to classify")
            return Job(state, self.questions, logits=self.logits, images=images, threshold=self.threshold)
        except NimbleError as error:
            return error

    def image_names(self, row: Row) -> list[str]:
        paths = (cell.get("path") if isinstance(cell, dict) else cell for cell in self._image_cells(row))
        return [path for path in paths if path and isinstance(path, str)]

    def _warn_of_a_list(self, only: Row) -> None:
        for field in self._texts.values():
            if any(isinstance(cell, list) and len(cell) > 1 for cell in field.cells(only)):
                remedy = f"; if each item is a row, give --records {quoted(field.name)}"
                log.warning(
                    f"{self.table.name} has one row, whose {quoted(field.name)} is a list and gets one answer"
                    + remedy * (self.table.format != "parquet")
                )

    def _state(self, row: Row) -> Content:
        parts = {
            name: _joined(field, cells) for name, field in self._texts.items() if (cells := field.cells(row))
        }
        return parts if parts and len(self.text_columns) > 1 else next(iter(parts.values()), "")

    def _image_cells(self, row: Row) -> list[object]:
        cells = [cell for field in self._pictures for cell in field.cells(row)]
        return [each for cell in cells for each in (cell if isinstance(cell, list) else [cell])]

    def _images(self, row: Row) -> tuple[Image, ...]:
        if not self.image_columns:
            return ()
        files = map(_bytes_or_path, self._image_cells(row))
        return local_images([self._image_file(file) for file in files if not is_blank(file)])

    def _image_file(self, cell: object) -> ImageFile:
        if isinstance(cell, bytes):
            return cell
        name = as_text(cell).strip()
        # A URL goes on as it is, to be refused as one.
        return name if "://" in name or name.startswith("data:") else self._folder / user_path(name)


def _bytes_or_path(cell: object) -> object:
    """A hub's data set has both, and its path is then of the machine that made it."""
    if not (isinstance(cell, dict) and cell.keys() & {"bytes", "path"}):
        return cell
    if (data := cell.get("bytes")) and isinstance(data, str):
        return from_base64(data, ("bytes",))
    return data or cell.get("path")


def _joined(field: Field, cells: Sequence[object]) -> Any:
    """Columns under one heading are the paragraphs of one text."""
    parts = [_content(cell, field.name) for cell in cells]
    return parts[0] if len(parts) == 1 else "\n\n".join(map(as_text, parts))


def _content(cell: object, column: str) -> Any:
    """The same text however the file was saved: a number as its digits, with plain line ends."""
    if isinstance(cell, NoValue):
        raise InvalidJobError((column,), "holds an error, or a formula that was never calculated")
    if isinstance(cell, bytes):
        try:
            cell = cell.decode()
        except UnicodeDecodeError:
            raise InvalidJobError((column,), "holds bytes that are not UTF-8 text") from None
    if isinstance(cell, dict | list):
        return plain_json(as_json(cell), (column,))
    return plain_json(as_text(cell).replace("\r\n", "\n").replace("\r", "\n").strip(), (column,))
