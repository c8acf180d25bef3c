"""Finds the header among a table's first records.

A record that names a wanted column may also be a title ("Subject, March export") or a row with that
word as a value. Taking either for the header would lose rows, or classify the wrong column.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nimble_worker.batch.columns import column_names, folded
from nimble_worker.batch.rows import as_text

Record = tuple[int, Sequence[object]]


@dataclass(frozen=True)
class Header:
    """`found` counts the wanted columns in it. `rival` is another row that is as likely to be it."""

    number: int
    cells: Sequence[object]
    found: int
    rival: int | None = None


class _Candidate:
    def __init__(self, record: Record, asked: set[str]) -> None:
        self.number, self.cells = record
        texts = [as_text(cell) for cell in self.cells]
        self.last_line = self.number + sum(text.count("\n") for text in texts)
        self.texts = {at: text[:200].strip('\ufeff"') for at, text in enumerate(texts) if text.strip()}
        self.extent = max(self.texts) + 1
        self.numbered = {place for place, text in self.texts.items() if _is_number_like(text.strip())}
        names = column_names([self.texts.get(place) for place in range(self.extent)])
        self.found = len(asked & {folded(name) for at in self.texts for name in (self.texts[at], names[at])})
        self.is_prose = is_spaced(texts)

    def stands_out(self, below: Sequence["_Candidate"]) -> bool:
        """Whether a word of it heads a column of numbers, ids or dates."""
        rows = [row for row in below if row.texts != self.texts]
        for place in self.texts.keys() - self.numbered:
            filled = [place in row.numbered for row in rows if place in row.texts]
            if filled and all(filled):
                return True
        return False

    def is_set_off(self, above: "_Candidate") -> bool:
        """Whether it is a row of words that follows a blank one."""
        return self.number > above.last_line + 1 and not self.numbered

    def could_head(self, row: "_Candidate") -> bool:
        is_full = len(self.texts) > max(1, self.extent / 2) and (row.is_prose or not self.is_prose)
        return is_full and (self.extent >= row.extent or self.found > 0)


def is_spaced(cells: Sequence[object]) -> bool:
    """Whether a space follows each delimiter, as in prose, or a table that someone typed."""
    return len(cells) > 1 and all(as_text(cell).startswith(" ") for cell in cells[1:])


def find_header(sample: Sequence[Record], wanted: Iterable[str]) -> Header | None:
    """The first record that names the most wanted columns; without one, the first that is no title.

    No record of `sample` may be blank.
    """
    asked = set(map(folded, wanted))
    rows = [_Candidate(record, asked) for record in sample]
    if not rows:
        return None
    usual = Counter(sorted((row.extent for row in rows), reverse=True)).most_common(1)[0][0]

    # Of each row that may be the header: how many columns it names, and whether it spans the table.
    ranks = [
        (0, False)
        if row.found == 1 and _is_a_value(rows[:place], row, rows[place + 1 :])
        else (row.found, row.extent >= usual)
        for place, row in enumerate(rows)
    ]
    place = ranks.index(max(ranks))
    best, found = rows[place], ranks[place][0]
    return Header(best.number, best.cells, found, _rival(best, rows[place + 1 :], usual) if found else None)


def _rival(best: _Candidate, below: Sequence[_Candidate], usual_extent: int) -> int | None:
    """The row that may be the header, if `best` may be a title."""
    if best.stands_out(below):
        return None
    is_narrow = best.extent < usual_extent
    for place, row in enumerate(below):
        if row.extent < usual_extent or row.texts == best.texts:
            continue
        stands_out = row.stands_out(below[place + 1 :])
        lacks_the_column = place == 0 and is_narrow and stands_out and not row.is_prose
        if lacks_the_column or (row.found >= best.found and (stands_out or is_narrow)):
            return row.number
    return None


def _is_a_value(above: Sequence[_Candidate], row: _Candidate, below: Sequence[_Candidate]) -> bool:
    is_under_a_header = any(other.could_head(row) for other in above)
    return is_under_a_header and not row.stands_out(below) and not row.is_set_off(above[-1])


def _is_number_like(text: str) -> bool:
    return 3 * sum(map(str.isdigit, text)) >= len(text) > 0
