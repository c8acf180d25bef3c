"""Cutting the state of a job that asks for it. Only the end that is kept is ever tokenized."""

from bisect import bisect_right
from collections.abc import Callable
from typing import TypeVar

from nimble_worker.core.errors import PromptTooLongError
from nimble_worker.core.job import Truncation
from nimble_worker.prompts.plan import Tokens

_Cuttable = TypeVar("_Cuttable", str, Tokens)

# Cutting a word changes its tokens, and WordPiece gives a word up to 100.
_SPARE_TOKENS = 128
_USUAL_CHARACTERS_PER_TOKEN = 6
# Text that gives hardly any tokens is not searched to its end.
_MOST_CHARACTERS_PER_TOKEN = 32
_CHARACTERS_ALWAYS_SEARCHED = 2**16


class Cutter:
    """`warnings` says whether it has cut anything."""

    def __init__(self, truncation: Truncation, limit: int) -> None:
        self._side, self.limit = truncation.side, min(limit, truncation.tokens or limit)
        self.warnings: tuple[str, ...] = ()

    def enough(self, text: str, count: Callable[[str], int]) -> str:
        """An end of `text` whose first or last `limit` tokens are those of the whole."""
        most = max(_CHARACTERS_ALWAYS_SEARCHED, _MOST_CHARACTERS_PER_TOKEN * self.limit)
        wanted = self.limit + _SPARE_TOKENS
        size = _USUAL_CHARACTERS_PER_TOKEN * wanted
        while size < min(most, len(text)) and count(self._end(text, size)) < wanted:
            size *= 2
        return self._cut(text, min(size, most))

    def tokens(self, state: Tokens, others: int) -> Tokens:
        """What fits beside the prompt's `others`."""
        if others >= self.limit:
            raise self._no_room(others)
        return self._cut(state, self.limit - others)

    def text(self, state: str, length: Callable[[str], int]) -> str:
        """For a prompt that quotes or escapes its state. `length` is the whole prompt's, with that text."""
        state = self.enough(state, length)
        if length(state) <= self.limit:
            return state
        size = bisect_right(range(1, len(state)), self.limit, key=lambda n: length(self._end(state, n)))
        if not size:
            raise self._no_room(length(""))
        return self._cut(state, size)

    def _cut(self, whole: _Cuttable, size: int) -> _Cuttable:
        if size < len(whole):
            part = "start" if self._side == "left" else "end"
            self.warnings = (f"state: its {part} was cut off, as asked, to fit {self.limit} tokens",)
        return self._end(whole, size)

    def _end(self, whole: _Cuttable, size: int) -> _Cuttable:
        return whole[-size:] if self._side == "left" else whole[:size]

    def _no_room(self, others: int) -> PromptTooLongError:
        return PromptTooLongError(
            ("truncation",),
            f"leaves no room for the state: without it the prompt is {others} tokens long, "
            f"and the limit is {self.limit}",
        )
