"""How often an encoder decides in w8a8 as it does in fp32, on a CSV file of texts and labels.

Half of the sampled rows give each class's mean, and the others go to the nearest. Each precision
uses its own vectors throughout, as a task trained on it would. The label is the file's last column.
"""

import argparse
import csv
import random
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import numpy as np

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.job import Job
from nimble_worker.core.settings import model_settings
from nimble_worker.worker.pipeline import Pipeline


def decisions(model, precision, classes):
    with closing(Pipeline(model_settings(model=model, precision=precision), ignore_progress)) as pipeline:
        pending = [[pipeline.embed(Job(text, ())) for text in texts] for texts in classes]
        vectors = np.array([[future.result() for future in futures] for futures in pending])
    known, held_out = np.split(vectors, 2, axis=1)
    means = known.mean(axis=1)
    return (held_out @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T).argmax(axis=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rows", type=int, default=8, help="for each class, in each half")
    arguments, by_label = parser.parse_args(), defaultdict(list)
    with arguments.file.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            by_label[[*row.values()][-1]].append(row["text"])
    classes = [random.Random(0).sample(texts, 2 * arguments.rows) for texts in by_label.values()]
    for model in arguments.models:
        exact, integer = (decisions(model, precision, classes) for precision in ("fp32", "w8a8"))
        right = [(found == np.arange(len(classes))[:, None]).sum() for found in (exact, integer)]
        print(f"{model}: {(exact == integer).sum()} of {exact.size} alike; right in fp32, w8a8:", *right)
