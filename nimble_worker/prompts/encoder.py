"""An encoder's layouts: `embedding` gives a job's vector, and `classes` a checkpoint's own labels.

Neither shows the model a question. A reader, of text or of images, turns the job into sequences.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from nimble_worker.core.errors import InvalidJobError, ScoringError
from nimble_worker.core.job import NO_AND_YES, Job, Option, Question
from nimble_worker.core.own_questions import NEEDS_TRAINING
from nimble_worker.prompts.plan import Plan, Rows, Tokens

LABEL = "label"


class Reader(Protocol):
    @property
    def version(self) -> str: ...

    @property
    def max_prompt_tokens(self) -> int: ...

    @property
    def example(self) -> Job:
        """A job that it reads, with no questions and with `logits`."""

    def text(self, job: Job) -> str:
        """What `prompt` shows."""

    def plan(self, job: Job, max_prompt_tokens: int | None = None) -> Plan: ...


class Classes(BaseModel):
    """A distinct name for each of a head's logits. Each of a multi-label head's is a question of its own."""

    labels: tuple[str, ...]
    multi_label: bool = False


class _EncoderLayout:
    cached_prefixes: tuple[Tokens, ...] = ()
    code_ids: Tokens = ()
    isolates_questions = True

    def __init__(self, name: str, reader: Reader, questions: tuple[Question, ...]) -> None:
        self._reader, self.questions = reader, questions
        self.version, self.max_prompt_tokens = f"{name}-1-{reader.version}", reader.max_prompt_tokens

    @cached_property
    def canary(self) -> Job:
        return replace(self._reader.example, questions=self.questions)

    def plan(self, job: Job, max_prompt_tokens: int | None = None) -> Plan:
        return self._reader.plan(job, max_prompt_tokens)

    def prompts(self, job: Job) -> list[tuple[str, Tokens]]:
        tokens = tuple(token for tree in self.plan(job).trees for token in tree.prefix)
        return [(self._reader.text(job), tokens)] * len(job.questions)


class EmbeddingLayout(_EncoderLayout):
    def __init__(self, reader: Reader) -> None:
        super().__init__("embedding", reader, ())

    def embedding(self, plan: Plan, rows_by_tree: Sequence[Rows]) -> NDArray[np.float32]:
        """Each window or image counts alike."""
        return _unit(_unit(_stacked(rows_by_tree)).sum(axis=0)).astype(np.float32)

    def option_logits(self, job: Job, rows_by_tree: Sequence[Rows]) -> list[list[float]]:
        raise InvalidJobError(("questions",), f"this model {NEEDS_TRAINING}")


class ClassesLayout(_EncoderLayout):
    def __init__(self, reader: Reader, classes: Classes) -> None:
        if classes.multi_label:
            questions = tuple(Question(label, "noul", None, NO_AND_YES) for label in classes.labels)
        else:
            questions = (Question(LABEL, "choice", None, tuple(Option(key, None) for key in classes.labels)),)
        super().__init__("classes", reader, questions)
        self._multi_label = classes.multi_label
        self._columns = {label: column for column, label in enumerate(classes.labels)}

    def option_logits(self, job: Job, rows_by_tree: Sequence[Rows]) -> list[list[float]]:
        """A choice is of the whole text, so windows are averaged. A label holds if any window has it."""
        rows = _stacked(rows_by_tree)
        if self._multi_label:
            logits = rows.max(axis=0).tolist()
            return [[0.0, logits[self._columns[question.id]]] for question in job.questions]
        logits = rows.mean(axis=0).tolist()
        return [[logits[self._columns[option.key]] for option in each.options] for each in job.questions]


def _stacked(rows_by_tree: Sequence[Rows]) -> NDArray[np.float64]:
    return np.array([rows[0] for rows in rows_by_tree], np.float64)


def _unit(vectors: NDArray[np.float64]) -> NDArray[np.float64]:
    lengths: NDArray[np.float64] = np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))
    if not 0 < lengths.min() <= lengths.max() < np.inf:
        raise ScoringError(
            "the model gave an embedding that is zero, NaN or infinite: "
            "its device or weights are damaged, or this job overflows the precision in use",
            retryable=True,
        )
    return vectors / lengths
