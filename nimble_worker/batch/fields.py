"""What a flag such as --text-column names in each row."""

from collections.abc import Sequence
from dataclasses import dataclass

from nimble_worker.batch.rows import Row, at_path, is_blank


@dataclass(frozen=True)
class Field:
    """`path` is a heading and the keys within its cells. `columns` are all that have that heading.

    `classes` are the names that the file gives to the numbers in it.
    """

    path: tuple[str, ...]
    columns: tuple[str, ...]
    classes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return ".".join(self.path)

    def cells(self, row: Row) -> list[object]:
        """Those that are not blank, in the file's order."""
        cells = (at_path(row.cells.get(column), self.path[1:]) for column in self.columns)
        return [cell for cell in cells if not is_blank(cell)]

    def labels(self, row: Row) -> list[object]:
        """As `cells`, with each class by its name."""
        return [_named(cell, self.classes) for cell in self.cells(row)]


def _named(cell: object, classes: Sequence[str]) -> object:
    if classes and isinstance(cell, list):
        return [_named(item, classes) for item in cell]
    if classes and type(cell) is int and -1 <= cell < len(classes):
        # A hub's data set marks a row without a label by -1.
        return None if cell == -1 else classes[cell]
    return cell
