"""Rows of cells under a header, which is what CSV and Excel share."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from nimble_worker.batch.columns import column_names, unused
from nimble_worker.batch.input_file import ReadOptions
from nimble_worker.batch.readers.header import Header, Record, headings
from nimble_worker.batch.readers.short_rows import Checked, with_footer_marked
from nimble_worker.batch.rows import Reader, Row, is_blank
from nimble_worker.core.errors import SettingsError

# Of a row's number, and a doubt about it.
Warn = Callable[[int, str], None]


class Grid(Reader):
    """A column with no heading is kept if any row has something in it.

    In a sheet, that goes for cells to the right of the header too. Delimited text gives `check`
    instead, which marks the records whose cells may have been cut in the wrong places.
    """

    def __init__(
        self,
        file_name: str,
        records: Callable[[], Iterable[Record]],
        header: Header,
        options: ReadOptions,
        check: Callable[[Iterable[Checked], Warn], Iterable[Checked]] | None = None,
    ) -> None:
        self.header = header
        self._file_name, self._records, self._check = file_name, records, check
        self._options, self._warned = options, set[str]()
        self._blank, self._unit = "" if check else None, "line" if check else "row"
        self._names, self._headings = column_names(header.cells), headings(header.cells)
        self.headed = list(zip(header.cells, self._names, strict=True))
        self._hidden = {index for index, cell in enumerate(header.cells) if is_blank(cell)}

    @property
    def columns(self) -> list[str]:
        return [name for index, name in enumerate(self._names) if index not in self._hidden]

    def rows(self) -> Iterator[Row]:
        rows: Iterable[Checked] = self._body()
        if not self._options.keep_short_rows:
            rows = with_footer_marked(rows, len(self.header.cells), self._warn, is_sheet=not self._check)
        return map(self._row, self._check(rows, self._warn) if self._check else rows)

    def _warn(self, number: int, doubt: str) -> None:
        """Once of each kind."""
        if doubt not in self._warned:
            self._warned.add(doubt)
            self.doubts = [*self.doubts, f"{self._file_name}, {self._unit} {number} {doubt}"]

    def _body(self) -> Iterator[Checked]:
        above = []
        for number, cells in self._records():
            if number > self.header.number:
                yield Checked(number, cells, self._header_error(number, cells))
            elif number < self.header.number and not all(map(is_blank, cells)):
                above.append(number)
        self.above_header = above

    def _row(self, checked: Checked) -> Row:
        names, (number, cells, error) = self._names, checked
        if len(cells) == len(names) and not self._hidden:
            return Row(number, dict(zip(names, cells, strict=False)), error)
        if not self._check and not all(map(is_blank, cells[len(names) :])):
            for index in range(len(names), len(cells)):
                names.append(unused(f"column_{index + 1}", names))
                self._hidden.add(index)
        named = dict(zip(names, [*cells, *[self._blank] * (len(names) - len(cells))], strict=False))
        for index in list(self._hidden):
            if is_blank(named[names[index]]):
                del named[names[index]]
            else:
                self._hidden.remove(index)
        return Row(number, named, error)

    def _header_error(self, number: int, cells: Sequence[object]) -> str | None:
        """Exports joined end to end have a header each."""
        # The search for the key spares nearly every row the slower comparison.
        if len(self._headings) < 2 or (self.header.key or "") not in "".join(map(str, cells)).lower():
            return None
        if (found := headings(cells)) == self._headings:
            return "repeats the header"
        if not self.header.is_like(self._headings, found):
            return None
        if self._options.header_row is None:
            unit, first = self._unit, self.header.number
            raise SettingsError(
                f"{self._file_name}, {unit} {number}: a second header, which differs from that in {unit} "
                f"{first}; save each export as a file of its own, or give --header-row {number} to leave "
                f"out what is above it, or --header-row {first} if it is only a row"
            )
        self._warn(number, "is read as a row; if it is a second header, the rows below it are misread")
        return None
