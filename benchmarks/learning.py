"""What `train` learns from public data sets, as JSON lines: `make bench-learning DATA=DIR`.

Each figure comes from `train` with no setting but the encoder, and then `batch` on a test file with the
folder that it wrote. DIR holds these CSV files, each with the column `text` or `image` and then the label:

- banking77-{train,test}.csv and nlupp-{train,test}.csv, from PolyAI-LDN/task-specific-datasets at 57ec275
  (Casanueva and colleagues, CC BY 4.0). NLU++ is its banking part, with folds 0 to 3 as the test, and
  `tags` joined by `;`.
- clinc150-{train,test,off-topic}.csv, from clinc/oos-eval at 828f809 (Larson and colleagues, CC BY 3.0).
- xsid-train-en.csv, the English validation set, and xsid-test-{en,de,it,zh}.csv, from mainlp/xsid at
  761d926 (van der Goot and colleagues, CC BY-SA 4.0). The tests' one further intent counts as mistakes.
- clothing.csv, with six photos of each garment, from alexeygrigorev/clothing-dataset-small at 1196151 (CC0).
"""

import argparse
import csv
import fnmatch
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import emit
from nimble_worker.evaluation.graded import grouped

BANKING = ("banking77-train.csv", ["banking77-test.csv"])
TAGS = ("nlupp-train.csv", ["nlupp-test.csv"])
LANGUAGES = [f"xsid-test-{language}.csv" for language in ("en", "de", "it", "zh")]
# The encoder, the training file and the test files. A name that ends in /ten-N is draw N of ten rows a class.
RUNS = {
    "xsid/multilingual": ("multilingual", "xsid-train-en.csv", LANGUAGES),
    "clothing/dinov2-small": ("dinov2-small", "clothing.csv", []),
    "clinc150/minilm": ("minilm", "clinc150-train.csv", ["clinc150-test.csv", "clinc150-off-topic.csv"]),
}
for name in ("multilingual", "minilm", "mpnet"):
    RUNS |= {f"nlupp/{name}": (name, *TAGS), f"banking77/{name}": (name, *BANKING)}
    RUNS |= {f"banking77/{name}/ten-{draw}": (name, *BANKING) for draw in range(3)}


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def command(*arguments):
    ran = subprocess.run([sys.executable, "-m", "nimble_worker", *arguments], capture_output=True, text=True)
    if ran.returncode:
        sys.exit(ran.stderr)
    return ran.stdout


def ten_a_class(source, column, draw, target):
    rows, sample = read(source), random.Random(draw).sample
    with target.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        for of_class in grouped(rows, lambda row: row[column]).values():
            writer.writerows(sample(of_class, 10))
    return target


def figures(rows, column):
    """A label or tag that the training file lacks counts as a mistake."""
    found = {"rows": len(rows), "unfamiliar": np.mean([row["unfamiliar"].lower() == "true" for row in rows])}
    if column == "tags":
        true = {(n, tag) for n, row in enumerate(rows) for tag in row[column].split(";") if tag}
        tags = [key.removesuffix("_answer") for key in rows[0] if key.endswith("_answer")]
        given = {(n, tag) for n, row in enumerate(rows) for tag in tags if row[f"{tag}_answer"] == "yes"}
        found["micro_f1"] = 2 * len(true & given) / (len(true) + len(given))
    elif column in rows[0]:
        right = np.array([row[f"{column}_answer"] == row[column] for row in rows])
        claimed = np.array([float(row[f"{column}_probability"]) for row in rows])
        gaps = np.bincount(np.minimum(claimed * 10, 9).astype(int), weights=right - claimed)
        found |= {"accuracy": right.mean(), "calibration_error": np.abs(gaps).sum() / len(rows)}
    return found


def run(name, data, scratch, flags):
    encoder, source, tests = RUNS[name]
    source, folder, output = data / source, scratch / "task", scratch / "answers.csv"
    column = list(read(source)[0])[1]
    if "/ten-" in name:
        source = ten_a_class(source, column, int(name[-1]), scratch / "ten.csv")
    report = json.loads(command("train", source, "--model", encoder, "--output", folder, "--json", *flags))
    held_out = (
        {"micro_f1": report["tags"]["micro"]["f1"]} if report["tags"] else {"accuracy": report["accuracy"]}
    )
    megabytes = sum(path.stat().st_size for path in folder.iterdir()) / 1e6
    emit(run=name, on="held-out rows", **held_out, head=report["head"], megabytes=megabytes)
    for test in tests:
        command("batch", data / test, "--model", folder, "--output", output, "--overwrite", *flags)
        emit(run=name, on=test, **figures(read(output), column))


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both commands.")
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default="*", help=f"a pattern for {', '.join(RUNS)}")
    arguments, flags = parser.parse_known_args()
    for name in fnmatch.filter(RUNS, arguments.only):
        with tempfile.TemporaryDirectory() as scratch:
            run(name, arguments.data, Path(scratch), flags)


if __name__ == "__main__":
    main()
