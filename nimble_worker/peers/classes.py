"""For peers that know only one set of classes: texts as jobs, and a result as a score for each class."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nimble_worker.core.answers import probabilities_of
from nimble_worker.core.errors import InvalidJobError, Location, NimbleError
from nimble_worker.core.job import Question, check_size
from nimble_worker.core.own_questions import named
from nimble_worker.core.result import Answer, NoulAnswer, Result, ScoreAnswer
from nimble_worker.core.validation import wrong_type

_UNASKED = (
    "has no classes of its own; serve a task or a fine-tuned classifier, or start the server with --questions"
)


@dataclass(frozen=True)
class Asked:
    """The server's `questions`, or else the model's own. The URL may name the one `question` to show."""

    questions: tuple[Question, ...] = ()
    question: str | None = None

    def scores(self, result: Result, *, raw: bool) -> list[tuple[str, float]]:
        """In the order of the classes. `raw` gives logits, which the job must have asked for."""
        if nouls := self.independent_labels(result):
            return [(name, _log_odds(answer) if raw else answer.noul) for name, answer in nouls.items()]
        answers = self._shown(result)
        if len(answers) > 1:
            raise InvalidJobError(
                ("question",), f"is needed; end the URL in ?question= and one of {named(answers)}"
            )
        (answer,) = answers.values()
        scores = (answer.logits or {}) if raw else probabilities_of(answer)
        return [(label_of(answer, key), score) for key, score in scores.items()]

    def independent_labels(self, result: Result) -> dict[str, NoulAnswer]:
        """Empty where the classes are one question's options."""
        answers = self._shown(result)
        nouls = {name: answer for name, answer in answers.items() if isinstance(answer, NoulAnswer)}
        # A classifier's one label stays one, as its peers have it. Else the top class would hide a no.
        is_classifier = not (self.questions or result.fingerprint.task or result.fingerprint.head)
        return nouls if len(nouls) == len(answers) and (len(nouls) > 1 or is_classifier) else {}

    def results(self, outcomes: Sequence[Result | NimbleError], at: Sequence[Location]) -> list[Result]:
        """These peers answer all texts or none. `at` is where each stood in the request."""
        if failed := [(each, at[n]) for n, each in enumerate(outcomes) if isinstance(each, NimbleError)]:
            # A retry is of no use while any of the errors would come again.
            error, location = min(failed, key=lambda pair: pair[0].retryable)
            raise self._explained(error, location) if isinstance(error, InvalidJobError) else error
        return [each for each in outcomes if isinstance(each, Result)]

    def _shown(self, result: Result) -> Mapping[str, Answer]:
        if self.question is None:
            return result.answers
        if self.question not in result.answers:
            raise InvalidJobError(("question",), f"is not asked here; name one of {named(result.answers)}")
        return {self.question: result.answers[self.question]}

    def _explained(self, error: InvalidJobError, at: Location) -> InvalidJobError:
        if error.location == ("questions",) and not self.questions and type(error) is InvalidJobError:
            return InvalidJobError(("model",), _UNASKED)
        if error.location[:1] == ("questions",) and self.questions:
            return type(error)(("model",), f"cannot answer the server's --questions: {error}")
        return type(error)(at, error.reason) if error.location in ((), ("state",)) else error


def checked_text(text: object, at: Location) -> str:
    if not isinstance(text, str):
        raise InvalidJobError(at, wrong_type("a string", text))
    if not text.strip():
        raise InvalidJobError(at, "is blank")
    check_size(len(text), at)
    return text


def label_of(answer: Answer, key: str) -> str:
    """A level goes by its description."""
    label = answer.legend[key] if isinstance(answer, ScoreAnswer) else key
    return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)


def _log_odds(answer: NoulAnswer) -> float:
    assert answer.logits
    return answer.logits["true"] - answer.logits["false"]
