"""Finds the header among a table's first records.

A record that names a wanted column may also be a title ("Subject, March export") or a row with that
word as a value. Taking either for the header would lose rows, or classify the wrong column.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from nimble_worker.batch.columns import column_names, folded
from nimble_worker.batch.rows import as_text, is_blank
from nimble_worker.core.errors import SettingsError

Record = tuple[int, Sequence[object]]

_SAMPLE_RECORDS = 50
_MAX_HEADING_LENGTH = 200


@dataclass(frozen=True)
class Header:
    """`found` counts the wanted columns in it, of which `key` is the first, as `headings` gives it.

    `alternative` is another row that is as likely to be it.
    """

    number: int
    cells: Sequence[object]
    found: int
    alternative: int | None = None
    key: str | None = None

    def confirmed(self, file_name: str) -> "Header":
        if self.alternative:
            either = f"row {self.number} or row {self.alternative}"
            raise SettingsError(f"the header of {file_name} could be {either}; say which with --header-row")
        return self

    def is_like(self, one: Mapping[int, str], other: Mapping[int, str]) -> bool:
        """Whether both rows head the same kind of export: they share the key, and most other headings."""
        if self.key not in other.values():
            return False
        ones, others = set(one.values()), set(other.values())
        return self.key in ones and len(ones & others) > max(1, min(len(ones), len(others)) / 2)


def headings(cells: Sequence[object]) -> dict[int, str]:
    """By their places. Plainer than `folded`, as every row of a file goes through it."""
    texts = (cell[:_MAX_HEADING_LENGTH] if isinstance(cell, str) else as_text(cell) for cell in cells)
    return {at: name for at, text in enumerate(texts) if (name := text.strip('\ufeff" \t\r\n\xa0').lower())}


class _Candidate:
    def __init__(self, record: Record, asked: set[str]) -> None:
        self.number, self.cells = record
        texts = [as_text(cell) for cell in self.cells]
        self.last_line = self.number + sum(text.count("\n") for text in texts)
        self.texts = {
            at: text[:_MAX_HEADING_LENGTH].strip('\ufeff"') for at, text in enumerate(texts) if text.strip()
        }
        self.width = max(self.texts) + 1
        self.numbered = {index for index, text in self.texts.items() if _is_number_like(text.strip())}
        names = column_names([self.texts.get(index) for index in range(self.width)])
        self.found = len(asked & {folded(name) for at in self.texts for name in (self.texts[at], names[at])})
        self.is_prose = is_spaced(texts)

    def heads_numbers(self, below: Sequence["_Candidate"]) -> bool:
        """Whether a word of it heads a column of numbers, ids or dates."""
        rows = [row for row in below if row.texts != self.texts]
        for index in self.texts.keys() - self.numbered:
            filled = [index in row.numbered for row in rows if index in row.texts]
            if filled and all(filled):
                return True
        return False

    def follows_a_gap(self, above: "_Candidate") -> bool:
        """Whether it is a row of words that follows a blank one."""
        return self.number > above.last_line + 1 and not self.numbered

    def could_head(self, row: "_Candidate") -> bool:
        is_full = len(self.texts) > max(1, self.width / 2) and (row.is_prose or not self.is_prose)
        return is_full and (self.width >= row.width or self.found > 0)


def is_spaced(cells: Sequence[object]) -> bool:
    """Whether a space follows each delimiter, as in prose, or a table that someone typed."""
    return len(cells) > 1 and all(as_text(cell).startswith(" ") for cell in cells[1:])


def sample_of(records: Iterable[Record], header_row: int | None) -> list[Record]:
    """The first records that are not blank, from the header on if it is known."""
    filled = (record for record in records if not all(map(is_blank, record[1])))
    return list(islice((record for record in filled if record[0] >= (header_row or 0)), _SAMPLE_RECORDS))


def find_header(sample: Sequence[Record], header_row: int | None, wanted: Sequence[str]) -> Header | None:
    """The first record that names the most wanted columns; without one, the first that is no title."""
    if header_row == 0:
        return Header(0, [None] * max((len(cells) for _, cells in sample), default=0), 0)
    asked = set(map(folded, wanted))
    rows = [_Candidate(record, asked) for record in sample if header_row in (None, record[0])]
    if not rows:
        return None
    usual = Counter(sorted((row.width for row in rows), reverse=True)).most_common(1)[0][0]

    # Of each row that may be the header: how many columns it names, and whether it spans the table.
    ranks = [
        (0, False)
        if row.found == 1 and _is_a_value(rows[:index], row, rows[index + 1 :])
        else (row.found, row.width >= usual)
        for index, row in enumerate(rows)
    ]
    index = ranks.index(max(ranks))
    best, found = rows[index], ranks[index][0]
    by_name = {folded(heading): heading for heading in headings(best.cells).values()}
    key = next((by_name[name] for name in map(folded, wanted) if name in by_name), None)
    header = Header(best.number, best.cells, found, key=key)
    # Of exports joined end to end, a later one may fit better, and the rows above it would be lost.
    for row in rows[: max(0, index - 1)]:
        if header.is_like(headings(best.cells), headings(row.cells)):
            return replace(header, number=row.number, cells=row.cells)
    return replace(
        header, alternative=_alternative(best, rows[index + 1 :], usual, header) if found else None
    )


def _alternative(
    best: _Candidate, below: Sequence[_Candidate], usual_width: int, header: Header
) -> int | None:
    """The row that may be the header, if `best` may be a title."""
    if best.heads_numbers(below):
        return None
    is_narrow = best.width < usual_width
    for index, row in enumerate(below):
        if row.width < usual_width or row.texts == best.texts:
            continue
        if index and header.is_like(headings(best.cells), headings(row.cells)):
            return None
        heads_numbers = row.heads_numbers(below[index + 1 :])
        lacks_the_column = index == 0 and is_narrow and heads_numbers and not row.is_prose
        if lacks_the_column or (row.found >= best.found and (heads_numbers or is_narrow)):
            return row.number
    return None


def _is_a_value(above: Sequence[_Candidate], row: _Candidate, below: Sequence[_Candidate]) -> bool:
    is_under_a_header = any(other.could_head(row) for other in above)
    return is_under_a_header and not row.heads_numbers(below) and not row.follows_a_gap(above[-1])


def _is_number_like(text: str) -> bool:
    return 3 * sum(map(str.isdigit, text)) >= len(text) > 0
