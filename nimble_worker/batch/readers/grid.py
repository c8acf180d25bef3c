"""Rows of cells under a header, which is what CSV and Excel share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from nimble_worker.batch.columns import column_names, unused
from nimble_worker.batch.readers.header import Header, Record
from nimble_worker.batch.rows import Row, as_text, is_blank


class Grid:
    """A column with no heading is kept if any row has something in it.

    In a sheet, that goes for cells to the right of the header too. Delimited text gives `error_of`
    instead, which says why a record's cells may have been cut in the wrong places.
    """

    def __init__(
        self,
        records: Callable[[], Iterable[Record]],
        header: Header,
        blank: object = None,
        error_of: Callable[[Sequence[Any]], str | None] | None = None,
    ) -> None:
        self.header = header
        self._records, self._blank, self._error_of = records, blank, error_of
        self._names = column_names(header.cells)
        self._hidden = {index for index, cell in enumerate(header.cells) if is_blank(cell)}

    @property
    def columns(self) -> list[str]:
        return [name for index, name in enumerate(self._names) if index not in self._hidden]

    def rows(self) -> Iterator[Row]:
        for number, cells in self._records():
            if number > self.header.number:
                yield self._row(number, cells)

    def _row(self, number: int, cells: Sequence[object]) -> Row:
        names, error = self._names, self._error_of(cells) if self._error_of else None
        if not self._error_of and not all(map(is_blank, cells[len(names) :])):
            for index in range(len(names), len(cells)):
                names.append(unused(f"column_{index + 1}", names))
                self._hidden.add(index)
        if self._is_the_header(cells):
            error = "repeats the header"
        named = dict(zip(names, [*cells, *[self._blank] * (len(names) - len(cells))], strict=False))
        for index in list(self._hidden):
            if is_blank(named[names[index]]):
                del named[names[index]]
            else:
                self._hidden.remove(index)
        return Row(number, named, error)

    def _is_the_header(self, cells: Sequence[object]) -> bool:
        """As in exports joined end to end, each of which may begin with a byte order mark."""
        header = self.header.cells
        return (
            len(cells) == len(header) > 1
            and cells[1:] == header[1:]
            and as_text(cells[0]).strip('\ufeff"') == as_text(header[0])
            and not all(map(is_blank, cells))
        )
