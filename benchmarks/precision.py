"""Accuracy on labelled samples, and how often each smaller precision decides as fp32 does."""

import argparse
from pathlib import Path

from benchmarks.harness import emit, labelled_jobs
from nimble_worker import Classifier
from tests.support import decision

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="a folder of .jsonl files: a job a line, with `labels`")
parser.add_argument("--model")
parser.add_argument("--precisions", nargs="*", default=["int8"])
options = parser.parse_args()

samples = {path.stem: labelled_jobs(options.data, path.stem) for path in sorted(options.data.glob("*.jsonl"))}
in_fp32 = {}
for precision in ("fp32", *options.precisions):
    agreed = total = 0
    with Classifier(options.model, device="cpu", precision=precision) as classifier:
        for name, rows in samples.items():
            results = [classifier.submit(row).result() for row in rows]
            found = [
                decision(r.answers[key])
                for r, row in zip(results, rows, strict=True)
                for key in row["labels"]
            ]
            labels = [label for row in rows for label in row["labels"].values()]
            right = sum(a == b for a, b in zip(found, labels, strict=True))
            same = sum(a == b for a, b in zip(found, in_fp32.setdefault(name, found), strict=True))
            emit(
                precision=precision,
                sample=name,
                decisions=len(found),
                accuracy=right / len(found),
                agreed=same,
            )
            agreed, total = agreed + same, total + len(found)
    emit(precision=precision, decisions=total, agreement=agreed / total)
