"""Tells a row that only leaves out its last blank cells from a part of a row, or a line of a footer.

A row with all its cells is never given an error here: its file says that it is whole.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from nimble_worker.batch.rows import as_text, is_blank

_MAX_FOOTER_ROWS = 20
_REMEDY = "give --keep-short-rows if it is a whole row"
# A digit in its first word.
_ID = re.compile(r"\s*\S{0,80}\d")


class Checked(NamedTuple):
    number: int
    cells: Sequence[object]
    error: str | None = None


def with_footer_marked(
    rows: Iterable[Checked], width: int, warn: Callable[[int, str], None], *, is_sheet: bool
) -> Iterator[Checked]:
    """A footer follows a blank row, and has only its first column filled. So may new rows with no labels yet.

    Only a lack of delimiters tells them apart, so a sheet's, or one that is padded, gets a warning.
    """
    held: list[Checked] = []
    after_gap, any_filled, any_short = False, False, is_sheet
    for row in rows:
        cells = row.cells
        is_lone = (len(cells) < 2 or is_blank(cells[1])) and all(map(is_blank, cells[2:]))
        if is_lone and all(map(is_blank, cells)):
            after_gap = any_filled
            if held:
                held.append(row)
                continue
        elif after_gap and (is_lone or (held and len(cells) < width)) and len(held) < _MAX_FOOTER_ROWS:
            held.append(row)
            continue
        else:
            after_gap, any_filled = False, any_filled or not is_lone
            any_short = any_short or len(cells) < width
            yield from held
            held.clear()
        yield row
    if any_short or any(len(row.cells) >= width and not is_blank(row.cells[0]) for row in held):
        if held:
            warn(held[0].number, "may begin a footer, which is read as rows; if so, delete it")
        yield from held
    else:
        yield from _marked(held, f"is below the table, like a footer; {_REMEDY}")


def with_splits_marked(
    rows: Iterable[Checked], width: int, sample: Sequence[Sequence[object]]
) -> Iterable[Checked]:
    """Short lines that together make one row, where full rows begin with an id and only the first does."""
    firsts = [cells[0] for cells in sample if len(cells) == width and not is_blank(cells[0])]
    return _with_splits_marked(rows, width) if firsts and all(map(_is_id, firsts)) else rows


def _with_splits_marked(rows: Iterable[Checked], width: int) -> Iterator[Checked]:
    parts: list[Checked] = []
    count = 0
    for row in rows:
        cells = row.cells
        if parts and (row.error or (cells and (is_blank(cells[0]) or _is_id(cells[0])))):
            yield from parts
            parts = []
        if parts:
            parts.append(row)
            count += max(0, len(cells) - 1)
            if count >= width:
                lines = f"lines {parts[0].number} to {row.number} look like one row"
                cause = "with a line break in a cell without quotes round it"
                yield from _marked(parts, f"{lines}, {cause}; {_REMEDY}")
                parts = []
        elif 1 < len(cells) < width and not row.error and _is_id(cells[0]):
            parts, count = [row], len(cells)
        else:
            yield row
    yield from parts


def _marked(rows: list[Checked], error: str) -> list[Checked]:
    return [row if all(map(is_blank, row.cells)) else row._replace(error=error) for row in rows]


def _is_lone(cells: Sequence[object]) -> bool:
    return all(map(is_blank, cells[1:]))


def _is_id(cell: object) -> bool:
    return bool(_ID.match(as_text(cell)))
