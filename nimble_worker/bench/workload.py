"""The jobs that are measured. Job number n is the same everywhere, and unlike every other."""

import random
import re
from dataclasses import dataclass

from nimble_worker.core.errors import SettingsError
from nimble_worker.core.images import Image
from nimble_worker.core.job import Job, Question
from nimble_worker.prompts.plan import Plan, Tokens, Tree

TRIAGE_SHAPE = "592+5x24"
# As long as Nimble's own system prompt.
RANDOM_PREFIX = (11,) * 80

_WORDS = """
    we I our my the a this order invoice account report payment export team plan card page button
    was is has shows needs stopped failed arrived charged changed cannot please again twice since
    yesterday today Friday March late wrong missing slow urgent and but because after before with
"""
# Ordinary tokens in any vocabulary: control tokens lie at the very start or the far end.
_TOKEN_IDS = range(10, 100)


@dataclass(frozen=True)
class TextWorkload:
    """Without `questions` it asks the model's own. `images` are for a model that reads no text."""

    questions: tuple[Question, ...]
    words: int
    images: tuple[Image, ...] = ()

    def __str__(self) -> str:
        count = len(self.questions)
        asked = f"{count} question{'s' * (count > 1)}" if count else "the model's own questions"
        return f"{'an image' if self.images else f'a text of {self.words} words'}, {asked}"

    def job(self, number: int) -> Job:
        if self.images:
            return Job("", self.questions, images=self.images)
        words = random.Random(number).choices(_WORDS.split(), k=self.words)
        # The number comes first, so that a server's prefix cache gains nothing from earlier jobs.
        return Job(f"{number}: {' '.join(words)}.", self.questions)


@dataclass(frozen=True)
class TokenWorkload:
    """Token ids in and logits out, with no tokenizer. `prefix` includes the cached prefix."""

    prefix: int
    branches: int
    branch_tokens: int

    @classmethod
    def parse(cls, shape: str) -> "TokenWorkload":
        parts = re.fullmatch(r"([1-9]\d{0,5})\+([1-9]\d{0,3})x([1-9]\d{0,3})", shape.replace(" ", ""))
        if parts is None:
            raise SettingsError(f"--shape: expected PREFIX+QUESTIONSxTOKENS, such as {TRIAGE_SHAPE}")
        return cls(*map(int, parts.groups()))

    def __str__(self) -> str:
        return f"{self.prefix} + {self.branches} x {self.branch_tokens} tokens"

    def plan(self, number: int, cached_prefix: Tokens = ()) -> Plan:
        draw = random.Random(number).choices
        if len(cached_prefix) >= self.prefix:
            cached_prefix = ()
        prefix = (*cached_prefix, *draw(_TOKEN_IDS, k=self.prefix - len(cached_prefix)))
        branches = tuple(tuple(draw(_TOKEN_IDS, k=self.branch_tokens)) for _ in range(self.branches))
        return Plan((Tree(prefix, branches, len(cached_prefix)),))
