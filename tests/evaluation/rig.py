"""Invented models whose true probabilities are known."""

from types import SimpleNamespace

import numpy as np

from nimble_worker.core.answers import answer_job
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.errors import PromptTooLongError
from nimble_worker.core.job import Job, questions_from
from nimble_worker.core.result import Fingerprint, Result, Usage
from nimble_worker.core.scorer import Health, ModelInfo
from nimble_worker.evaluation.graded import Source
from nimble_worker.evaluation.runs import Labelled, LabelledRow, run_rows

FINGERPRINT = Fingerprint(**dict.fromkeys(Fingerprint.model_fields, "fake"))


def question_of(kind, options=2, name="q", **more):
    criteria = None if kind == "noul" else [f"option {place}" for place in range(options)]
    return questions_from({name: {"type": kind, "criteria": criteria, **more}})[0]


def scorer_of(logits_of, calibration=None):
    """`logits_of(state, question)` gives a row. A text with "endless" in it is too long."""

    async def score(job):
        if "endless" in str(job.state):
            raise PromptTooLongError(("state",), "is too long")
        logits = [list(logits_of(job.state, question)) for question in job.questions]
        answers = answer_job(job, logits, calibration or Calibration())
        return Result(model="fake", answers=answers, usage=Usage(input_tokens=1), fingerprint=FINGERPRINT)

    async def health():
        return Health([ModelInfo("fake", FINGERPRINT)])

    return SimpleNamespace(capacity=8, score=score, health=health)


def run_of(question, logits, labels, texts=None, calibration=None):
    texts = texts or [f"text {number}" for number in range(len(labels))]
    rows = []
    for number, (text, label) in enumerate(zip(texts, labels, strict=True), start=1):
        job = Job(text, (question,), logits=True)
        source = Source.of("rows.csv", number, job)
        rows.append(LabelledRow(source, job.questions, {question.id: int(label)}, lambda job=job: job))
    by_text = dict(zip(texts, np.asarray(logits, dtype=float).tolist(), strict=True))
    return run_rows(Labelled(rows), scorer_of(lambda text, _: by_text[text], calibration))


def drawn(rows, options, seed, spread=2.0):
    """Logits that are perfectly calibrated, and labels drawn from them."""
    random = np.random.default_rng(seed)
    logits = random.normal(0, spread, (rows, options))
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
