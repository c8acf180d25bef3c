"""Finds the rows in JSON documents: an array, pages of one, an array within objects, or columns."""

from collections.abc import Iterator, Sequence
from typing import Any

from nimble_worker.batch.columns import folded, listed, quoted
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.strict_json import MAX_DEPTH

# As a path: the object itself is the row.
_ITSELF = "."

_Object = dict[str, Any]
# An array, under the object that holds it.
_Place = tuple[_Object, list[Any]]


def rows_in(documents: list[Any], wanted: Sequence[str], path: str | None, file_name: str) -> list[object]:
    """`documents` are the values that follow one another in the file. `path` is that of --records."""
    items = [item for document in documents for item in _items(document)]
    if path is None:
        are_objects = documents and all(isinstance(document, dict) for document in documents)
        path = _path_of_rows(documents, wanted, file_name) if are_objects else _ITSELF
    if path == _ITSELF:
        return items
    rows: list[object] = []
    for number, page in enumerate(items, start=1):
        if path not in (arrays := dict(_arrays_in(page))):
            where = f"object {number} of {file_name}" if len(items) > 1 else file_name
            others = f"; it has {listed(list(arrays))}" if arrays else ""
            raise SettingsError(f"--records: {where} has no array {quoted(path)}{others}")
        rows += _rows_at(*arrays[path], wanted[0])
    return rows


def _items(document: object) -> list[Any]:
    if not isinstance(document, list):
        return [document]
    are_pages = all(isinstance(page, list) for page in document) and any(map(_has_objects, document))
    return [item for page in document for item in page] if are_pages else document


def _path_of_rows(pages: list[_Object], wanted: Sequence[str], file_name: str) -> str:
    keys = {folded(part) for name in wanted for part in (name, name.partition(".")[0])}
    # The first is a labelled job, whose state may hold arrays of its own.
    if any({"state", "labels"} <= page.keys() or (pages[1:] and _has_any(page, keys)) for page in pages):
        return _ITSELF
    places = [(path, *place) for page in pages for path, place in _arrays_in(page)]
    tables = [path for path, _, array in places if _has_objects(array)]
    matching = [path for path, _, array in places if any(_has_any(row, keys) for row in array)]
    first = pages[0]
    if any(folded(key) in keys for key, value in first.items() if isinstance(value, str)):
        matching.append(_ITSELF)
    for path, holder, array in places:
        if array and not _has_objects(array) and folded(path.rpartition(".")[2]) == folded(wanted[0]):
            # One row may have a list as its text, unless other lists line up with it.
            lengths = [len(value) for value in holder.values() if isinstance(value, list)]
            are_columns = len(set(lengths)) == 1 and (len(lengths) > 1 or len(holder) == 1)
            matching += [path] if are_columns else [path, _ITSELF]
    if len(candidates := list(dict.fromkeys(matching or tables))) == 1 and (matching or not pages[1:]):
        return candidates[0]
    if pages[1:] and not matching:
        return _ITSELF
    if not candidates and len(first) == 1 and isinstance(next(iter(first.values())), list):
        return next(iter(first))
    if candidates:
        itself = f", where {quoted(_ITSELF)} is the whole object as one row" * (_ITSELF in candidates)
        raise SettingsError(
            f"the rows of {file_name} could be any of {listed(candidates)}{itself}; say which with --records"
        )
    if first and all(isinstance(value, dict | list) for value in first.values()):
        raise SettingsError(
            f"{file_name} is an object with the keys {listed(list(first))}, and its rows are not in one "
            "plain place; save them as one array of objects, or name their array with --records"
        )
    return _ITSELF


def _rows_at(holder: _Object, array: list[Any], text_column: str) -> list[Any]:
    """An array of plain values is a column, beside the others of its length."""
    if _has_objects(array) or not array:
        return array
    columns = {
        key: value for key, value in holder.items() if isinstance(value, list) and len(value) == len(array)
    }
    if len(columns) == 1 and folded(next(iter(columns))) != folded(text_column):
        return array
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _arrays_in(value: object, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, _Place]]:
    """Those that lie in no other array, by their paths."""
    if isinstance(value, dict) and depth < MAX_DEPTH:
        for key, member in value.items():
            if isinstance(member, list):
                yield prefix + key, (value, member)
            else:
                yield from _arrays_in(member, f"{prefix}{key}.", depth + 1)


def _has_objects(array: list[Any]) -> bool:
    return any(isinstance(item, dict) for item in array)


def _has_any(row: object, keys: set[str]) -> bool:
    return isinstance(row, dict) and not keys.isdisjoint(map(folded, row))
