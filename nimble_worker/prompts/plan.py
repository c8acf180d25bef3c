"""What a layout hands to the engine, and what it needs from a tokenizer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from nimble_worker.core.errors import InvalidJobError, Location, PromptTooLongError
from nimble_worker.core.job import Job, Question

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Tokens = tuple[int, ...]

Rows = Sequence[Sequence[float]]
"""What the engine read from one tree: a row per branch.

A decoder's row holds the logits of the option codes at the branch's last token.
An encoder-decoder's row holds the log-probability of each of the branch's tokens.
An encoder's tree has one row: its pooled vector, or the logits of the checkpoint's own classes.
"""


@dataclass(frozen=True, slots=True, eq=False)
class Tile:
    """Pixels, as height x width x RGB, that fill the prefix's image tokens from `start` on."""

    pixels: "NDArray[np.uint8]"
    start: int


@dataclass(frozen=True, slots=True)
class Tree:
    """A prefix that is computed once, and the branches that continue it.

    The prefix's first `cached_tokens` are the template's own, the same in every job.
    """

    prefix: Tokens
    branches: tuple[Tokens, ...]
    cached_tokens: int = 0
    tiles: tuple[Tile, ...] = ()

    def row_width(self, multiple: int = 1) -> int:
        """Of the prefix with its longest branch, padded."""
        longest = len(self.prefix) + max(map(len, self.branches), default=0)
        return longest + -longest % multiple


@dataclass(frozen=True, slots=True)
class Plan:
    """`row_multiple` is set where the graph shares nothing: it runs a padded row for each branch."""

    trees: tuple[Tree, ...]
    warnings: tuple[str, ...] = ()
    row_multiple: int | None = None

    @property
    def token_count(self) -> int:
        return sum(len(tree.prefix) + sum(map(len, tree.branches)) for tree in self.trees)

    @property
    def longest_row(self) -> int:
        return max(tree.row_width() for tree in self.trees)

    @property
    def tokens_computed(self) -> int:
        """A cached prefix was computed when the model loaded."""
        if multiple := self.row_multiple:
            return sum(len(tree.branches) * tree.row_width(multiple) for tree in self.trees)
        return self.token_count - sum(tree.cached_tokens for tree in self.trees)

    @property
    def tokens_saved(self) -> int:
        """How many more a whole row for each branch would take."""
        if self.row_multiple:
            return 0
        return sum(len(tree.prefix) * (len(tree.branches) - 1) + tree.cached_tokens for tree in self.trees)


class Tokenizer(Protocol):
    def encode(self, text: str) -> Tokens:
        """Users' text: nothing in it becomes a control token, and nothing is added or cut."""

    def encode_template(self, text: str) -> Tokens:
        """A layout's own text, with its control tokens recognised."""

    def frame(self, pair: bool) -> tuple[Tokens, ...]:
        """An encoder's control tokens: those before a text, between the texts of a pair, and after."""

    @property
    def unknown_id(self) -> int | None: ...


class Layout(Protocol):
    @property
    def version(self) -> str:
        """Changes whenever the same job would give other tokens. Any part after a + names libraries."""

    @property
    def max_prompt_tokens(self) -> int: ...

    @property
    def cached_prefixes(self) -> tuple[Tokens, ...]:
        """Every beginning that a tree's `cached_tokens` may stand for."""

    @property
    def code_ids(self) -> Tokens:
        """The tokens whose logits a decoder's graph must give."""

    @property
    def questions(self) -> tuple[Question, ...]:
        """The model's own, if it answers no others."""

    @property
    def isolates_questions(self) -> bool:
        """Whether a question's prompt is the same whatever else the job asks."""

    @property
    def canary(self) -> Job | None:
        """The job that checks a model which cannot answer the usual one."""

    def plan(self, job: Job, max_prompt_tokens: int | None = None) -> Plan: ...

    def option_logits(self, job: Job, rows_by_tree: Sequence[Rows]) -> list[list[float]]:
        """A row per question, and in it a logit per option."""

    def prompts(self, job: Job) -> list[tuple[str, Tokens]]:
        """Each question's prompt, as text and as tokens."""


@runtime_checkable
class Embedder(Layout, Protocol):
    def embedding(self, plan: Plan, rows_by_tree: Sequence[Rows]) -> "NDArray[np.float32]":
        """The whole job as one unit vector."""


@dataclass(frozen=True, slots=True)
class Scores:
    """A logit for each option, by question id."""

    logits: Mapping[str, Sequence[float]]
    is_unfamiliar: bool


class Head(Protocol):
    """What `train` fitted on an embedder's vectors."""

    @property
    def questions(self) -> tuple[Question, ...]: ...

    @property
    def digest(self) -> str: ...

    def scores(self, embedding: "NDArray[np.float32]") -> Scores: ...


def refuse_images(job: Job) -> None:
    if job.images:
        raise InvalidJobError(
            job.images[0].location,
            "is an image, and this model reads text only; leave it out, or use a vision model",
        )


def check_length(
    length: int, model_limit: int, caller_limit: int | None, location: Location, image_tokens: int = 0
) -> None:
    if length > (limit := prompt_limit(model_limit, caller_limit)):
        raise too_long(location, str(length), limit, image_tokens)


def prompt_limit(model_limit: int, caller_limit: int | None) -> int:
    return model_limit if caller_limit is None else min(model_limit, caller_limit)


def too_long(location: Location, length: str, limit: int, image_tokens: int = 0) -> PromptTooLongError:
    remedy = f", or send fewer or smaller images (they take {image_tokens})" if image_tokens else ""
    return PromptTooLongError(
        location,
        f"the prompt is {length} tokens long and the limit is {limit}; nothing is cut unasked, "
        f"so shorten the state or the questions{remedy}",
    )
