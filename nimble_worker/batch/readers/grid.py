"""Rows of cells under a header, which is what CSV and Excel share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from nimble_worker.batch.columns import column_names, unused
from nimble_worker.batch.readers.header import Header, Record, find_header
from nimble_worker.batch.rows import Row, as_text, is_blank

_SAMPLE_RECORDS = 50


def sample_of(records: Iterable[Record], header_row: int | None) -> list[Record]:
    """The first records that are not blank, from the header on if it is known."""
    wanted = (
        (number, cells)
        for number, cells in records
        if number >= (header_row or 0) and not all(map(is_blank, cells))
    )
    return list(islice(wanted, _SAMPLE_RECORDS))


def header_of(sample: Sequence[Record], header_row: int | None, wanted: Sequence[str]) -> Header | None:
    if header_row == 0:
        return Header(0, [None] * max((len(cells) for _, cells in sample), default=0), 0)
    return find_header([record for record in sample if header_row in (None, record[0])], wanted)


class Grid:
    """A column with no heading is kept if any row has something in it.

    In a sheet, that goes for cells to the right of the header too. Delimited text gives `fault_of`
    instead, which says why a record's cells may have been cut in the wrong places.
    """

    def __init__(
        self,
        records: Callable[[], Iterable[Record]],
        header: Header,
        blank: object = None,
        fault_of: Callable[[Sequence[Any]], str | None] | None = None,
    ) -> None:
        self.header = header
        self._records, self._blank, self._fault_of = records, blank, fault_of
        self._names = column_names(header.cells)
        self._hidden = {place for place, cell in enumerate(header.cells) if is_blank(cell)}

    @property
    def columns(self) -> list[str]:
        return [name for place, name in enumerate(self._names) if place not in self._hidden]

    def rows(self) -> Iterator[Row]:
        for number, cells in self._records():
            if number > self.header.number:
                yield self._row(number, cells)

    def _row(self, number: int, cells: Sequence[object]) -> Row:
        names, fault = self._names, self._fault_of(cells) if self._fault_of else None
        if not self._fault_of and not all(map(is_blank, cells[len(names) :])):
            for place in range(len(names), len(cells)):
                names.append(unused(f"column_{place + 1}", names))
                self._hidden.add(place)
        if self._is_the_header(cells):
            fault = "repeats the header"
        named = dict(zip(names, [*cells, *[self._blank] * (len(names) - len(cells))], strict=False))
        for place in list(self._hidden):
            if is_blank(named[names[place]]):
                del named[names[place]]
            else:
                self._hidden.remove(place)
        return Row(number, named, fault)

    def _is_the_header(self, cells: Sequence[object]) -> bool:
        """As in exports joined end to end, each of which may begin with a byte order mark."""
        header = self.header.cells
        return (
            len(cells) == len(header) > 1
            and cells[1:] == header[1:]
            and as_text(cells[0]).strip('\ufeff"') == as_text(header[0])
            and not all(map(is_blank, cells))
        )
