"""Makes a job of a row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nimble_worker.batch.columns import TEXT_COLUMN
from nimble_worker.batch.rows import NoValue, Row, as_json, as_text, at_path, is_blank
from nimble_worker.batch.table import Table
from nimble_worker.core.errors import InvalidJobError, NimbleError
from nimble_worker.core.images import Image, ImageFile, local_images
from nimble_worker.core.job import Content, Job, Question, with_threshold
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
        if not (text_columns or image_columns or table.find(TEXT_COLUMN)) and table.find(IMAGE_COLUMN):
            image_columns = [IMAGE_COLUMN]
        if not text_columns and (not image_columns or table.find(TEXT_COLUMN)):
            text_columns = [TEXT_COLUMN]
        self._paths = {name: table.field(name, "--text-column") for name in text_columns}
        self.text_columns = {name: ".".join(path) for name, path in self._paths.items()}
        self.image_columns = [table.column(name, "--image-column") for name in image_columns]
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
        return [path for path in map(row.cells.get, self.image_columns) if path and isinstance(path, str)]

    def _state(self, row: Row) -> Content:
        parts = {
            name: _content(cell, column)
            for name, column in self.text_columns.items()
            if not is_blank(cell := at_path(row.cells, self._paths[name]))
        }
        return parts if parts and len(self.text_columns) > 1 else next(iter(parts.values()), "")

    def _images(self, row: Row) -> tuple[Image, ...]:
        if not self.image_columns:
            return ()
        cells = [row.cells.get(column) for column in self.image_columns]
        paths = [path for cell in cells for path in (cell if isinstance(cell, list) else [cell])]
        return local_images([self._image_file(path) for path in paths if not is_blank(path)])

    def _image_file(self, cell: object) -> ImageFile:
        if isinstance(cell, bytes):
            return cell
        name = as_text(cell).strip()
        # A URL goes on as it is, to be refused as one.
        return name if "://" in name or name.startswith("data:") else self._folder / user_path(name)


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
