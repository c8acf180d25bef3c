"""Names a table's columns, and finds a column by what a person calls it."""

import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches

from nimble_worker.batch.rows import as_text, clipped
from nimble_worker.core.errors import SettingsError

TEXT_COLUMN = "text"
_MAX_LISTED = 40
_MAX_SHOWN_LENGTH = 48


def normalized(text: str) -> str:
    """Without case, compatibility forms or invisible marks."""
    return unicodedata.normalize("NFKC", text).casefold().replace("\ufeff", "").replace("\u200b", "")


def folded(name: str) -> str:
    """Alike for names that differ only in case, spacing, or the sign between words."""
    plain = normalized(name)
    return " ".join(plain.replace("_", " ").replace("-", " ").split()) or plain


def column_names(header: Sequence[object]) -> list[str]:
    """Each differs from the others: a blank is `column_3`, and two `text` are `text_1` and `text_2`."""
    given = [_heading(cell) for cell in header]
    totals, seen, taken = Counter(given), Counter[str](), set(given)
    names = []
    for index, name in enumerate(given, start=1):
        seen[name] += 1
        if not name or totals[name] > 1:
            name = unused(f"{name}_{seen[name]}" if name else f"column_{index}", taken)
            taken.add(name)
        names.append(name)
    return names


def repeated_headings(headed: Iterable[tuple[object, str]]) -> dict[str, tuple[str, ...]]:
    """The columns under each heading that comes more than once."""
    columns = defaultdict(list)
    for heading, column in headed:
        columns[_heading(heading)].append(column)
    return {heading: tuple(its) for heading, its in columns.items() if heading and len(its) > 1}


def _heading(cell: object) -> str:
    return as_text(cell).replace("\ufeff", "").strip()


def unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def find_column(columns: Sequence[str], name: str) -> str | None:
    """Raises SettingsError if several fit equally well."""
    if name in columns:
        return name
    alike = [column for column in columns if folded(column) == folded(name)]
    if len(alike) > 1:
        raise SettingsError(f"{quoted(name)} could be any of {listed(alike)}; name one of them exactly")
    return alike[0] if alike else None


def missing_column(columns: Sequence[str], name: str) -> str:
    close = get_close_matches(name, columns[:1000], n=1)
    hint = f" (did you mean {quoted(close[0])}?)" if close else ""
    return f"has no column {quoted(name)}{hint}; its columns are {listed(columns)}"


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
    return ", ".join(map(quoted, names[:_MAX_LISTED])) + more


def quoted(name: str) -> str:
    """A name from a file, clipped and escaped, so that a message is safe to print."""
    shown = clipped(name, _MAX_SHOWN_LENGTH)
    return json.dumps(shown, ensure_ascii=not shown.isprintable())
