"""Reads a label as people write it."""

import json
import math
import re
import unicodedata

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import Option, Question

_SIDES = {"false": ("false", "no", "n", "f", "0"), "true": ("true", "yes", "y", "t", "1")}
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)[.,]0{1,2}")
_LONGEST_SHOWN = 60
_MOST_LISTED = 100


class LabelReader:
    """Finds the place of the option that a label names."""

    def __init__(self, question: Question, *, typed: bool = False) -> None:
        """With `typed`, a number is a level's index, as in the labelled format, even among levels
        described by numbers. In a table there is no telling "3" from 3, so descriptions win.
        """
        self._question = question
        options = list(enumerate(question.options))
        keys = [(option.key, place) for place, option in options]
        described = [(o.description, place) for place, o in options if isinstance(o.description, str)]
        self._by_index = typed and question.kind == "score"
        self._numbered = question.kind == "score" and any(_is_number(text) for text, _ in described)
        names = described if self._numbered else keys
        sides = [(word, place) for place, option in options for word in _synonyms(option)]
        self._exact = _places(names)
        # In falling order of certainty: the first that knows a label decides.
        self._folded = [_places([(_fold(n), p) for n, p in named]) for named in (names, described, sides)]

    def read(self, value: object) -> int | None:
        """None for a blank. Raises SettingsError, listing the labels allowed."""
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return None
        text = value if isinstance(value, str) else _spelled(value)
        if not (folded := _fold(text)):
            return None
        if self._by_index and isinstance(value, int | float):
            found = [place for place, option in enumerate(self._question.options) if option.key == folded]
        else:
            known = (
                self._exact.get(text),
                self._exact.get(text.strip()),
                *(f.get(folded) for f in self._folded),
            )
            found = next(filter(None, known), [])
        if len(found) == 1:
            return found[0]
        fault = "fits several of its options" if found else "is not one of its labels"
        raise SettingsError(
            f"{_quoted(self._question.id)}: {_quoted(text)} {fault}, which are {self._allowed()}"
        )

    def _allowed(self) -> str:
        options = self._question.options
        if self._question.kind == "noul":
            return "yes and no (or true and false, or 1 and 0)"
        if self._question.kind == "choice":
            names = [_quoted(option.key) for option in options]
        elif self._numbered and not self._by_index:
            names = [_quoted(str(option.description)) for option in options]
        else:
            names = [f"{option.key} or {_quoted(str(option.description))}" for option in options]
        more = f", and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
        return ", ".join(names[:_MOST_LISTED]) + more


def option_name(question: Question, place: int) -> str:
    """As a person would say it."""
    option = question.options[place]
    if question.kind == "noul":
        return "yes" if option.key == "true" else "no"
    if question.kind == "score" and isinstance(option.description, str):
        return f"{option.key} ({option.description})"
    return option.key


def _synonyms(option: Option) -> tuple[str, ...]:
    """A spreadsheet turns a typed "true" into a boolean, whatever the question's kind."""
    word = _fold(option.key)
    return next((side for side in _SIDES.values() if word in side[:2]), ())


def _places(names: list[tuple[str, int]]) -> dict[str, list[int]]:
    places: dict[str, list[int]] = {}
    for name, place in names:
        places.setdefault(name, []).append(place)
    return places


def _spelled(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, bool | dict | list) else str(value)


def _fold(text: str) -> str:
    plain = unicodedata.normalize("NFKC", text).casefold().replace("\u200b", "").replace("\ufeff", "")
    words = " ".join(re.sub(r"(?<=\w)[_-](?=\w)", " ", plain).split())
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(words)) else words


def _is_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?\d+", _fold(text)) is not None


def _quoted(text: str) -> str:
    """`repr` escapes control characters, so that a message is safe to print."""
    return repr(text if len(text) <= _LONGEST_SHOWN else text[:_LONGEST_SHOWN] + "...")
