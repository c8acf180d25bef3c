"""Reads a label as people write it."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise

from nimble_worker.batch.columns import normalized
from nimble_worker.batch.rows import as_text, clipped, is_blank
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import Option, Question

BOOLEANS = (("false", "no", "n", "f", "0"), ("true", "yes", "y", "t", "1"))
# Its mark may set off thousands or decimals.
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3}|\.\d\d0)")
NUMBER = re.compile(rf"(?!{AMBIGUOUS_NUMBER.pattern}$)[+-]?(\d+|\d*[.,]\d+)(e[+-]\d\d?)?")
SEVERAL_LABELS = "holds several labels; name a column of lists with --tags-column"
_TAG_SEPARATOR = re.compile(r"[;,|\r\n]")
_QUOTED = re.compile("|".join(rf"{quote}(?:[^{quote}\\]|\\.)*{quote}" for quote in "'\""))
# A list of texts or numbers, as JSON or pandas writes it into a cell.
_WRITTEN_LIST = re.compile(r"""\s*\[(['"].*['"]|[\d., ]*)\]\s*""", re.DOTALL)
_LEVEL_NUMBER = re.compile(r"(?:(?<!\w)-)?(?<![\d.,])\d{1,9}(?![.,]?\d)")
_MAX_SHOWN_LENGTH = 60
_MAX_LISTED = 100


class LabelReader:
    """Finds the index of the option that a label names."""

    def __init__(self, question: Question, *, typed: bool = False, column: Iterable[object] = ()) -> None:
        """With `typed`, a number is a level's index, as in the labelled format, even among levels
        described by numbers. In a table there is no telling "3" from 3, so descriptions win.
        `column` has all its labels, which may show that they count from 0 where the levels do not.
        """
        self.question = question
        options = list(enumerate(question.options))
        keys = [(option.key, index) for index, option in options]
        described = [(o.description, index) for index, o in options if isinstance(o.description, str)]
        self._by_index = typed and question.kind == "score"
        self._numbered = question.kind == "score" and any(_is_number(text) for text, _ in described)
        names = described if self._numbered else keys
        self.note = ""
        if question.kind == "score" and not typed:
            numbers = _level_numbers(question)
            # Beside bare numbers, an index was never a label.
            if not self._numbered:
                self.note = _index_note(question, numbers, column)
            if numbers and not self.note:
                self._numbered, names = True, [(number, index) for index, number in enumerate(numbers)]
        synonyms = [(word, index) for index, option in options for word in _synonyms(option)]
        self._exact = _indices(names)
        # In falling order of certainty: the first that knows a label decides.
        self._folded = [
            _indices([(fold_label(n), p) for n, p in named]) for named in (names, described, synonyms)
        ]

    def read(self, value: object) -> int | None:
        """None for a blank. Raises SettingsError, listing the labels allowed."""
        if not (isinstance(value, str) and value in self._exact):
            value = only_label([value])
        if isinstance(value, list):
            raise SettingsError(f"{_quoted(self.question.id)}: {SEVERAL_LABELS}")
        text = json.dumps(value, default=str) if isinstance(value, bool | dict) else str(value)
        if is_blank(value) or not (folded := fold_label(text)):
            return None
        if self._by_index and isinstance(value, int | float):
            found = [index for index, option in enumerate(self.question.options) if option.key == folded]
        else:
            exact = [self._exact.get(text), self._exact.get(text.strip())]
            found = next(filter(None, [*exact, *(names.get(folded) for names in self._folded)]), [])
        if len(found) == 1:
            return found[0]
        cause = "fits several of its options" if found else "is not one of its labels"
        raise SettingsError(
            f"{_quoted(self.question.id)}: {_quoted(text)} {cause}, which are {self._allowed()}"
        )

    def knows(self, label: str) -> bool:
        return any(fold_label(label) in names for names in self._folded)

    def _allowed(self) -> str:
        options = self.question.options
        if self.question.kind == "noul":
            return "yes and no (or true and false, or 1 and 0)"
        if self.question.kind == "choice":
            names = [_quoted(option.key) for option in options]
        elif self._numbered and not self._by_index:
            names = [_quoted(str(option.description)) for option in options]
        else:
            names = [f"{option.key} or {_quoted(str(option.description))}" for option in options]
        more = f", and {len(names) - _MAX_LISTED} more" if len(names) > _MAX_LISTED else ""
        return ", ".join(names[:_MAX_LISTED]) + more


def only_label(cells: Sequence[object]) -> object:
    """What the cells hold, in lists or not: None, one label, or a list of several."""
    labels: dict[str, object] = {}
    for cell in cells:
        is_written = isinstance(cell, str) and _WRITTEN_LIST.fullmatch(cell)
        for label in cell if isinstance(cell, list) else tags_in(cell) if is_written else [cell]:
            if not is_blank(label):
                labels.setdefault(as_text(label), label)
    return list(labels.values()) if len(labels) > 1 else next(iter(labels.values()), None)


def _level_numbers(question: Question) -> list[str]:
    """Of levels that count up or down by one, such as "1 star" and "2 stars", or "P2" and "P1"."""
    found = [_LEVEL_NUMBER.search(as_text(option.description)) for option in question.options]
    numbers = [int(each[0]) for each in found if each]
    steps = {high - low for low, high in pairwise(numbers)}
    return list(map(str, numbers)) if all(found) and steps in ({1}, {-1}) else []


def _index_note(question: Question, numbers: Sequence[str], column: Iterable[object]) -> str:
    """Says that numbers are read as indices, where a person may have meant otherwise."""
    met = set(filter(_is_number, {fold_label(as_text(label)) for label in column}))
    if not met or not met <= {option.key for option in question.options}:
        return ""
    if met <= set(numbers) or (not numbers and "0" in met):
        return ""
    first = _quoted(as_text(question.options[0].description))
    return f"{question.id}: its labels are read as counting from 0, which is {first}."


def tags_in(cell: object) -> list[str]:
    """A list, or text with separators, which may be a list as JSON or pandas writes it."""
    tags = cell if isinstance(cell, list) else _split(as_text(cell).strip())
    return [text.strip() for text in map(as_text, tags) if fold_label(text)]


def _split(text: str) -> list[str]:
    if text.startswith("[") and text.endswith("]"):
        with suppress(ValueError, RecursionError):
            return list(json.loads(text))
        if not _QUOTED.sub("", inner := text[1:-1]).strip(", \r\n"):
            return [re.sub(r"\\(['\"\\])", r"\1", tag[1:-1]) for tag in _QUOTED.findall(inner)]
        if "]" not in inner:
            return [tag.strip().strip("'\"") for tag in _TAG_SEPARATOR.split(inner)]
    return _TAG_SEPARATOR.split(text)


def option_name(question: Question, index: int) -> str:
    """As a person would say it."""
    option = question.options[index]
    if question.kind == "noul":
        return "yes" if option.key == "true" else "no"
    if question.kind == "score" and isinstance(option.description, str):
        return f"{option.key} ({option.description})"
    return option.key


def _synonyms(option: Option) -> tuple[str, ...]:
    """A spreadsheet turns a typed "true" into a boolean, whatever the question's kind."""
    word = fold_label(option.key)
    return next((words for words in BOOLEANS if word in words[:2]), ())


def _indices(names: list[tuple[str, int]]) -> dict[str, list[int]]:
    indices: dict[str, list[int]] = {}
    for name, index in names:
        indices.setdefault(name, []).append(index)
    return indices


@lru_cache(maxsize=4096)
def fold_label(text: str) -> str:
    """Alike for the spellings of one label."""
    text = normalized(text).strip()
    # Digits alone may be an id, whose leading zeros count.
    if NUMBER.fullmatch(text) and not text.isdigit():
        digits = f"{Decimal(text.replace(',', '.')):zf}"
        return digits.rstrip("0").rstrip(".") if "." in digits else digits
    return " ".join(re.sub(r"(?<=\w)[_-](?=\w)", " ", text).split())


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?\d+", fold_label(text)) is not None


def _quoted(text: str) -> str:
    """`repr` escapes control characters, so that a message is safe to print."""
    return repr(clipped(text, _MAX_SHOWN_LENGTH))
