"""What a worker decides, so that drift shows. Only the operator's sets and models give labels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram

from nimble_worker.core.answers import confidence_of, likeliest
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import Job, Question
from nimble_worker.core.logs import log
from nimble_worker.core.question_sets import load_questions
from nimble_worker.core.result import Result
from nimble_worker.core.scorer import ModelInfo

QuestionSets = Mapping[str, Sequence[Question]]

_MOST_SERIES = 2000
# For each task. Lower, as nobody asked for these.
_MOST_OWN_SERIES = 256
_CONFIDENCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


def watched_sets(names_or_paths: Sequence[str]) -> QuestionSets:
    """By label: a built-in set's name, or a file's without its ending."""
    sets: dict[str, Sequence[Question]] = {}
    for given in names_or_paths:
        label, questions = Path(given).stem, load_questions(given)
        if sets.setdefault(label, questions) != questions:
            raise SettingsError(f"watch_questions: two different sets are called {label}; rename one file")
    series = sum(len(question.options) for questions in sets.values() for question in questions)
    if series > _MOST_SERIES:
        raise SettingsError(
            f"watch_questions: the sets have {series} options, each a series; the limit is {_MOST_SERIES}"
        )
    return sets


class AnswerMetrics:
    def __init__(self, sets: QuestionSets, registry: CollectorRegistry) -> None:
        self._sets = {label: _as_asked(questions) for label, questions in sets.items()}
        confidence = Histogram(
            "nimble_answer_confidence",
            "Each answer's confidence; for yes or no, |2p - 1|.",
            ["type"],
            buckets=_CONFIDENCES,
            registry=registry,
        )
        self._for_review = Counter(
            "nimble_answers_for_review", "Answers that are marked for review.", registry=registry
        )
        self._answers = Counter(
            "nimble_answers",
            "Answers to the watched question sets, by their likeliest option.",
            ["question_set", "question", "answer"],
            registry=registry,
        )
        self._confidences = {kind: confidence.labels(kind) for kind in ("noul", "choice", "score")}
        # For each task that is served, its series by question and answer.
        self._own: dict[str, dict[tuple[str, str], Counter]] = {}
        for label, questions in sets.items():
            for question in questions:
                for option in question.options:
                    self._answers.labels(label, question.id, option.key)

    def watch_own_questions(self, tasks: Sequence[ModelInfo]) -> None:
        """In place of those before, so that swaps add no series."""
        own, left_out = dict[str, dict[tuple[str, str], Counter]](), 0
        for task in tasks:
            room = min(_MOST_OWN_SERIES, _MOST_SERIES - sum(map(len, own.values())))
            series = own[task.name] = {}
            for question in task.questions:
                if len(series) + len(question.options) > room:
                    left_out += 1
                    continue
                for option in question.options:
                    key = question.id, option.key
                    series[key] = self._answers.labels(f"model:{task.name}", *key)
        earlier, self._own = self._own, own
        for name, series in earlier.items():
            for key in series.keys() - own.get(name, {}).keys():
                self._answers.remove(f"model:{name}", *key)
        if left_out:
            log.warning(
                "some answers are not counted by option", questions=left_out, most_options=_MOST_OWN_SERIES
            )

    def count(self, job: Job, result: Result) -> None:
        asked = _as_asked(job.questions) if self._sets else None
        labels = [label for label, questions in self._sets.items() if questions == asked]
        own = self._own.get(result.model)
        for question_id, answer in result.answers.items():
            self._confidences[answer.type].observe(confidence_of(answer))
            if answer.review:
                self._for_review.inc()
            if own and (series := own.get((question_id, likeliest(answer)))):
                series.inc()
            for label in labels:
                self._answers.labels(label, question_id, likeliest(answer)).inc()


def _as_asked(questions: Sequence[Question]) -> dict[str, Question]:
    """Another wording would answer otherwise, and pass for drift. A threshold changes no answer."""
    return {question.id: replace(question, threshold=None) for question in questions}
