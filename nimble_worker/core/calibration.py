"""From logits to probabilities."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from nimble_worker.core.job import Question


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

    `question_sets` overrides both. It holds adjustments by `set_digest`, then by question id.
    `by_id` is for a model with questions of its own, whose answer to one depends on no other.
    """

    temperatures: Mapping[str, float] = field(default_factory=dict)
    question_sets: Mapping[str, Mapping[str, Adjustment]] = field(default_factory=dict)
    by_id: bool = False

    @classmethod
    def uniform(cls, temperature: float) -> "Calibration":
        return cls(dict.fromkeys(("choice", "noul", "score"), temperature))

    @property
    def digest(self) -> str:
        sets = {
            digest: {name: asdict(adjustment) for name, adjustment in fitted.items()}
            for digest, fitted in self.question_sets.items()
        }
        return _sha256(json.dumps({**self.temperatures, **sets}, sort_keys=True))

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

    def _fitted(self, questions: Sequence[Question]) -> Mapping[str, Adjustment]:
        if self.by_id:
            return {name: each for fitted in self.question_sets.values() for name, each in fitted.items()}
        return self.question_sets.get(set_digest(questions), {})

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


def temperature_key(question: Question) -> str:
    options = len(question.options)
    size = "2" if options <= 2 else "3-5" if options <= 5 else "6-10" if options <= 10 else "11+"
    return f"{question.kind}:{size}"


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
