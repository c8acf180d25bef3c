"""From logits to probabilities."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Literal

from nimble_worker.core.job import Question
from nimble_worker.core.own_questions import named

# No job has a question with this id, so no whole set is mistaken for one question.
ANY_ID = ""


@dataclass(frozen=True)
class Adjustment:
    """Each option's logit is divided by the temperature, and its offset, if any, is then added."""

    temperature: float
    offsets: Mapping[str, float] = field(default_factory=dict)

    def shares(self, question: Question, logits: Sequence[float]) -> list[float]:
        largest = max(logits)
        scaled = [(logit - largest) / self.temperature for logit in logits]
        if self.offsets:
            pairs = zip(scaled, question.options, strict=True)
            shifted = [value + self.offsets.get(option.key, 0.0) for value, option in pairs]
            largest = max(shifted)
            scaled = [value - largest for value in shifted]
        weights = list(map(math.exp, scaled))
        total = math.fsum(weights)
        return [weight / total for weight in weights]


@dataclass(frozen=True)
class Calibration:
    """A temperature per kind of question; a key such as "choice:3-5" overrides it for that size.

    `question_sets` overrides both. It holds adjustments by `set_digest`, then by question id, and each
    again under its `question_digest`. Those count where the model `reads` each question by itself.
    """

    temperatures: Mapping[str, float] = field(default_factory=dict)
    question_sets: Mapping[str, Mapping[str, Adjustment]] = field(default_factory=dict)
    reads: Literal["the set", "each question", "no question"] = "the set"

    @classmethod
    def uniform(cls, temperature: float) -> "Calibration":
        return cls(dict.fromkeys(("choice", "noul", "score"), temperature))

    @property
    def digest(self) -> str:
        sets = {
            digest: {name: asdict(adjustment) for name, adjustment in fitted.items()}
            for digest, fitted in self.question_sets.items()
        }
        # The first release loads these fits and never applies them, so it must have another digest.
        alone = {"alone": True} if any(ANY_ID in fitted for fitted in sets.values()) else {}
        return _sha256(json.dumps({**self.temperatures, **sets, **alone}, sort_keys=True))

    def over(self, own: "Calibration") -> "Calibration":
        """This one, with the model's own temperatures for the questions that it leaves out."""
        kept = {
            key: value
            for key, value in own.temperatures.items()
            if key.split(":")[0] not in self.temperatures
        }
        return Calibration({**kept, **self.temperatures}, self.question_sets)

    def probabilities(
        self, questions: Sequence[Question], logits: Sequence[Sequence[float]]
    ) -> list[list[float]]:
        """A row for each of a job's questions."""
        fitted = self._fitted(questions) if self.question_sets else {}
        return [
            (fitted.get(question.id) or self._general(question)).shares(question, row)
            for question, row in zip(questions, logits, strict=True)
        ]

    def warnings(self, questions: Sequence[Question]) -> list[str]:
        """Of the questions whose ids have a fit that does not apply to them as they are asked."""
        if not self.question_sets or self.reads == "no question":
            return []
        if set_digest(questions) in self.question_sets:
            return []
        known, fitted = self._by_id, self._fitted(questions)
        missed = [each.id for each in questions if each.id in known and each.id not in fitted]
        if not missed:
            return []
        return [
            f"calibration: the fit for {named(missed)} was made with other words or in another set of "
            "questions, so only the general temperature applies; ask as it was fitted, or calibrate again"
        ]

    def applies_to(self, questions: Sequence[Question]) -> bool:
        """False if it has fits for particular questions, and none for these."""
        return not self.question_sets or bool(self._fitted(questions))

    @cached_property
    def _by_id(self) -> Mapping[str, Adjustment]:
        return {name: each for fitted in self.question_sets.values() for name, each in fitted.items()}

    def _fitted(self, questions: Sequence[Question]) -> Mapping[str, Adjustment]:
        if self.reads == "no question":
            return self._by_id
        whole = self.question_sets.get(set_digest(questions))
        if whole is not None or self.reads == "the set":
            return whole or {}
        alone = ((each.id, self.question_sets.get(question_digest(each), {})) for each in questions)
        return {name: fitted[ANY_ID] for name, fitted in alone if ANY_ID in fitted}

    def _general(self, question: Question) -> Adjustment:
        of_kind = self.temperatures.get(question.kind, 1.0)
        return Adjustment(self.temperatures.get(temperature_key(question), of_kind))


def set_digest(questions: Sequence[Question]) -> str:
    """Covers all that a model can read of a set, in its order. A threshold is not read."""
    read = [
        [question.id, question.kind, question.wording, [[o.key, o.description] for o in question.options]]
        for question in questions
    ]
    return _sha256(json.dumps(read))[:16]


def question_digest(question: Question) -> str:
    return set_digest([replace(question, id=ANY_ID, instructions=question.wording)])


def temperature_key(question: Question) -> str:
    options = len(question.options)
    size = "2" if options <= 2 else "3-5" if options <= 5 else "6-10" if options <= 10 else "11+"
    return f"{question.kind}:{size}"


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
