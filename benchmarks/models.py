"""Accuracy, time and memory of the models that need no labels, on the same rows, as JSON lines.

    python -m benchmarks.models ROWS.jsonl flan-t5-base flan-t5-large deberta-zeroshot

Each model has a process of its own. They take the rows in turn, so that a slow spell falls on all alike.
"""

import json
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from benchmarks.harness import emit, in_own_process
from nimble_worker import Classifier
from nimble_worker.core.answers import likeliest
from nimble_worker.engine.cpu import cpu_model, usable_cores

ROWS_A_TURN = 20


@cache
def loaded(model):
    return Classifier(model, device="cpu")


def build(model):
    loaded(model).close()


def answer(model, rows):
    """For each row, its seconds, and whether each of its answers is right."""
    classifier, outcomes = loaded(model), []
    for row in rows:
        started = time.perf_counter()
        answers = classifier.classify(row["state"], row["questions"]).answers
        seconds = time.perf_counter() - started
        keys = {
            name: label if isinstance(label, str) else json.dumps(label)
            for name, label in row["labels"].items()
        }
        outcomes.append((seconds, [likeliest(answers[name]) == key for name, key in keys.items()]))
    return outcomes


def facts(model):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    return {"precision": loaded(model).fingerprint.precision, "peak_mb": peak}


if __name__ == "__main__":
    path, *models = sys.argv[1:]
    with Path(path).open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    emit(cpu=cpu_model(), cores=usable_cores(), rows=len(rows))
    for model in models:
        in_own_process(build, model)
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {model: stack.enter_context(ProcessPoolExecutor(1, spawn)) for model in models}
        outcomes = {model: [] for model in models}
        for start in range(0, len(rows), ROWS_A_TURN):
            for model, process in processes.items():
                outcomes[model] += process.submit(answer, model, rows[start : start + ROWS_A_TURN]).result()
        for model, process in processes.items():
            emit(
                model=model,
                accuracy=statistics.fmean(right for _, row in outcomes[model] for right in row),
                median_ms=1000 * statistics.median(seconds for seconds, _ in outcomes[model]),
                **process.submit(facts, model).result(),
            )
