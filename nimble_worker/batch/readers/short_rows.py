"""Tells a row that only leaves out its last blank cells from a part of a row, or a line of a footer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nimble_worker.batch.rows import as_text, is_blank

_MAX_FOOTER_ROWS = 20
_REMEDY = "give --keep-short-rows if it is a whole row"


class Checked(NamedTuple):
    number: int
    cells: Sequence[object]
    error: str | None = None


def with_footer_marked(rows: Iterable[Checked], width: int) -> Iterator[Checked]:
    """A footer follows a blank row, begins with a lone cell, and has no row as full as any above it."""
    held: list[Checked] = []
    fewest, after_gap, is_double_spaced, count = 0, False, False, 0
    for row in rows:
        filled = len(row.cells) - sum(map(is_blank, row.cells))
        # Of two columns, a text without its label is as likely, unless the second cell is not even there.
        is_lone = filled == 1 and (width > 2 or len(row.cells) < width)
        if filled < fewest and (held or (is_lone and after_gap and not is_double_spaced)):
            held.append(row)
            if not filled or len(held) <= _MAX_FOOTER_ROWS:
                continue
            yield from held
        else:
            yield from held
            yield row
        if filled:
            fewest = 1 if held else min(fewest or filled, filled)
            is_double_spaced = count > 0 and after_gap and (is_double_spaced or count == 1)
            count += 1
        held, after_gap = [], not filled
    error = f"is below the table, like a footer; {_REMEDY}"
    for row in held:
        yield row if all(map(is_blank, row.cells)) else row._replace(error=error)


def with_splits_marked(
    rows: Iterable[Checked], width: int, sample: Sequence[Sequence[object]]
) -> Iterator[Checked]:
    """Lines that a line break without quotes made of one row.

    The first ends in a column of prose, and the others do not begin as the sample's full rows all do.
    """
    full = [cells for cells in sample if len(cells) == width]
    starts = {_shape(cells[0]) for cells in full}
    prose = {at for cells in full for at, cell in enumerate(cells) if _shape(cell)[1]}
    # Where rows begin with prose, the next line's first cell could be anything.
    if len(starts) > 1 or not prose or (False, True) in starts:
        yield from rows
        return
    parts: list[Checked] = []
    cells = 0
    for row in rows:
        if parts and not row.error and _goes_on(row, cells == width, starts):
            parts.append(row)
            cells += max(0, len(row.cells) - 1)
            continue
        yield from _marked(parts, cells >= width)
        if not row.error and len(row.cells) - 1 in prose and _shape(row.cells[0]) in starts:
            parts, cells = [row], len(row.cells)
        else:
            parts = []
            yield row
    # A lone cell under the last full row may be a total.
    yield from _marked(parts, cells >= width and bool(parts) and len(parts[0].cells) < width)


def _goes_on(row: Checked, is_complete: bool, starts: set[tuple[bool, bool]]) -> bool:
    if all(map(is_blank, row.cells)):
        return not is_complete and len(row.cells) < 2
    return _shape(row.cells[0]) not in starts and (len(row.cells) == 1 or not is_complete)


def _marked(parts: list[Checked], make_a_row: bool) -> list[Checked]:
    if len(parts) < 2 or not make_a_row:
        return parts
    error = (
        f"lines {parts[0].number} to {parts[-1].number} look like one row, "
        f"with a line break in a cell without quotes round it; {_REMEDY}"
    )
    return [part if all(map(is_blank, part.cells)) else part._replace(error=error) for part in parts]


def _shape(cell: object) -> tuple[bool, bool]:
    """Whether it has a digit, and whether it has several words."""
    text = as_text(cell)[:80].strip()
    return any(map(str.isdigit, text)), " " in text
