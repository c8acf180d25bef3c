"""A chat model's prompt: the images and the state once, then each question with its lettered options."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from string import ascii_uppercase
from typing import Protocol

from nimble_worker.core.errors import Location, ModelError
from nimble_worker.core.images import Image
from nimble_worker.core.job import MAX_OPTIONS, Job, Option, Question
from nimble_worker.prompts.budget import Budget
from nimble_worker.prompts.codes import as_text, check_codes, code_logits, encode_after
from nimble_worker.prompts.placeholders import with_images_named
from nimble_worker.prompts.plan import Plan, Rows, Tile, Tokenizer, Tokens, Tree, refuse_images
from nimble_worker.prompts.truncation import Cutter

SYSTEM_PROMPT = "Answer each multiple-choice question with the letter of the best option, and nothing else."

# The last place where every row's tokens agree: the space that follows joins the question's first word.
_QUESTION = "Question:"
_REQUEST = "Answer with the letter."
# With a letter or a digit: without one, as in `<=>`, a single token is only punctuation.
_TAG = re.compile(r"<(?=[^<>\s]{0,63}[^\W_])[^<>\s]{1,64}>")


@dataclass(frozen=True, slots=True)
class Frame:
    """What a chat template puts before and after a user's message, up to the reply's first token."""

    opening: str
    closing: str


class Picture(Protocol):
    """An image of which only the header has been read."""

    @property
    def tokens(self) -> Tokens: ...

    @property
    def text(self) -> str:
        """What the model's own processor would expand into `tokens`."""

    @property
    def warnings(self) -> Sequence[str]: ...

    def tiles(self, start: int) -> Sequence[Tile]:
        """Decodes the image. `start` is where its tokens begin in the prefix."""


class Pictures(Protocol):
    @property
    def version(self) -> str:
        """Changes whenever the same file would give other tokens or tiles."""

    @property
    def libraries(self) -> str | None:
        """The decoders' releases, which may round a pixel differently."""

    def open(self, images: Sequence[Image], max_side: int | None) -> Sequence[Picture]:
        """Refuses what a header shows to be unusable, and decodes nothing."""


@dataclass(frozen=True, slots=True)
class _Draft:
    """A job's prompt before any image is decoded. Each picture comes with its label and its start."""

    pictures: Sequence[tuple[str, Picture, int]]
    passage: str
    askings: Sequence[str]
    prefix: Tokens
    branches: tuple[Tokens, ...]
    warnings: tuple[str, ...]


class ChatLayout:
    """Without `pictures` the model reads text only."""

    questions, canary = (), None
    isolates_questions = True

    def __init__(
        self, tokenizer: Tokenizer, frame: Frame, max_prompt_tokens: int, pictures: Pictures | None = None
    ) -> None:
        self._tokenizer, self._frame, self._pictures = tokenizer, frame, pictures
        self.max_prompt_tokens = max_prompt_tokens
        parts = [frame.opening, frame.closing, pictures.version if pictures else None]
        self.version = f"chat-1:{_digest(parts)}"
        if pictures and pictures.libraries:
            self.version += f"+{_digest(pictures.libraries)}"
        # A space before the message joins its first word, and the closing is not the start of a text.
        opening = frame.opening if pictures else frame.opening.rstrip(" ")
        self._opening, self._space = tokenizer.encode_template(opening), frame.opening[len(opening) :]
        # After plain text, such as `[/INST]` or `Assistant:`, a reply's first token begins with a space.
        is_spaced = frame.closing[-1:] not in "\n>" and len(encode_after(tokenizer.encode, ":", " A")) == 1
        closing = frame.closing.rstrip(" ") if is_spaced else frame.closing
        self._closing = encode_after(tokenizer.encode_template, _REQUEST, closing)
        self.cached_prefixes = (self._opening,)
        codes = _single_token_codes(tokenizer, is_spaced)
        self.codes, self.code_ids = tuple(codes.values()), tuple(codes)

    def plan(self, job: Job, max_prompt_tokens: int | None = None) -> Plan:
        draft = self._draft(job, max_prompt_tokens)
        tiles = tuple(tile for _, picture, start in draft.pictures for tile in picture.tiles(start))
        warnings = tuple(warning for _, picture, _ in draft.pictures for warning in picture.warnings)
        return Plan(
            (Tree(draft.prefix, draft.branches, len(self._opening), tiles),), draft.warnings + warnings
        )

    def option_logits(self, job: Job, rows_by_tree: Sequence[Rows]) -> list[list[float]]:
        return code_logits(job, rows_by_tree)

    def prompts(self, job: Job) -> list[tuple[str, Tokens]]:
        draft = self._draft(job, None)
        shown = "".join(label + picture.text for label, picture, _ in draft.pictures)
        return [
            (
                f"{self._frame.opening}{shown}{draft.passage}{asking}{self._frame.closing}",
                draft.prefix + branch,
            )
            for asking, branch in zip(draft.askings, draft.branches, strict=True)
        ]

    def _draft(self, job: Job, max_prompt_tokens: int | None) -> _Draft:
        if self._pictures is None:
            refuse_images(job)
        job = with_images_named(job)
        opened = self._pictures.open(job.images, job.max_image_side) if self._pictures else ()
        prefix, pictures = self._opening, []
        for number, picture in enumerate(opened, start=1):
            label = f"Image {number}:" if len(job.images) > 1 else ""
            prefix += self._encoded(self._tokenizer.encode, "\n", label)
            pictures.append((label, picture, len(prefix)))
            prefix += picture.tokens

        budget = Budget(self._tokenizer, job, self.max_prompt_tokens, max_prompt_tokens)
        state, image_tokens = as_text(job.state).strip(), len(prefix) - len(self._opening)
        shares: dict[Location, int] = {("state",): 0}

        def check(at: Location, told: Tokens, branch: Tokens) -> None:
            parts = shares | {("state",): len(told), at: len(branch)}
            length = len(prefix) + len(told) + len(branch)
            budget.check_prompt(max(parts, key=parts.__getitem__), length, image_tokens)

        def tell(state: str) -> Tokens:
            return self._encoded(self._tokenizer.encode, "\n", self._space + _passage(state))

        if job.images:
            shares[tuple(job.images[-1].location)] = image_tokens
        if not job.truncation:
            budget.screen(("state",), state)
        told = () if job.truncation else tell(state)
        askings, branches = [], []
        for question in job.questions:
            at, asking = ("questions", question.id), self._asking(question)
            branch = self._encoded(partial(budget.encode, at), ":", asking) + self._closing
            check(at, told, branch)
            budget.spend(("questions",), len(branch))
            askings.append(asking)
            branches.append(branch)
        if cutter := job.truncation and Cutter(job.truncation, budget.prompt_limit):
            others = len(prefix) + max(map(len, branches))
            told = tell(state := cutter.text(state, lambda text: others + len(tell(text))))
        budget.spend((), image_tokens + len(told))
        warnings = cutter.warnings if cutter else ()
        return _Draft(pictures, _passage(state), askings, prefix + told, tuple(branches), warnings)

    def _asking(self, question: Question) -> str:
        check_codes(question, len(self.codes))
        wording = question.id.replace("_", " ") if question.instructions is None else question.instructions
        listed = [
            f"{code}. {_listed(question, option)}"
            for code, option in zip(self.codes, question.options, strict=False)
        ]
        return "\n".join([f" {as_text(wording).strip()}", *listed, _REQUEST])

    def _encoded(self, encode: Callable[[str], Tokens], before: str, text: str) -> Tokens:
        """Users' text. A tag that the vocabulary holds without calling it special is cut after its `<`."""
        uncut = encode_after(encode, before, text)
        if len(uncut) > self.max_prompt_tokens:  # it is about to be refused
            return uncut
        whole = {
            tag
            for tag in set(_TAG.findall(text))
            if len(encode_after(self._tokenizer.encode, "\n", tag)) == 1
        }
        if not whole:
            return uncut
        cuts = [found.start() + 1 for found in _TAG.finditer(text) if found[0] in whole]
        tokens: list[int] = []
        for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
            tokens += encode_after(self._tokenizer.encode, "\n" if start else before, text[start:end])
        return tuple(tokens)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]


def _passage(state: str) -> str:
    return f"{state}\n\n{_QUESTION}" if state else _QUESTION


def _listed(question: Question, option: Option) -> str:
    described = "" if option.description is None else as_text(option.description).strip()
    if question.kind == "score":
        return described or option.key
    label = {"false": "No", "true": "Yes"}[option.key] if question.kind == "noul" else option.key.strip()
    return f"{label}: {described}" if described else label


def _single_token_codes(tokenizer: Tokenizer, is_spaced: bool) -> dict[int, str]:
    """A to Z, then pairs of them, keeping each that is one token of its own. They set the option limit."""
    codes: dict[int, str] = {}
    for code in (*ascii_uppercase, *map("".join, product(ascii_uppercase, repeat=2))):
        tokens = encode_after(tokenizer.encode, *((":", f" {code}") if is_spaced else ("\n", code)))
        if len(tokens) == 1 and tokens[0] != tokenizer.unknown_id:
            codes.setdefault(tokens[0], code)
    if list(codes.values())[:2] != ["A", "B"]:
        raise ModelError("the chat layout needs the letters A and B to be single, distinct tokens")
    return dict(islice(codes.items(), MAX_OPTIONS))
