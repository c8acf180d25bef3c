"""The commands that wrote the stored files. The recorder and the tests share them."""

import json
import shutil

from tests.released.rig import FIXTURES, JOB, portable, run

INPUTS = FIXTURES / "inputs"
FOLDERS = ("t5", "llama", "lfm2-vl")
SETTINGS_FILES = ("every-key", "cpu", "gpu")
OUTPUTS = ("out.csv", "out.tsv", "out.jsonl", "out.xlsx", "out.parquet")
ROWS_KEPT = 3
# Each input has a blank row, so that the files hold an error too.
SOME_ROWS_FAILED = 3

# Inputs are named from the working folder, since the reports repeat their paths.
_MODEL = ("--model", FIXTURES / "built" / "t5", "--threads", 1)
_LABELLED = ("labelled.csv", "--questions", "questions.json", "--json", *_MODEL)
BATCH = ("batch", "tickets.csv", "--questions", "questions.json", *_MODEL)
CALIBRATE = ("calibrate", *_LABELLED, "--output", "calibration.json")
EVAL = (
    "eval", *_LABELLED, "--calibration", "calibration.json", "--against", "uncalibrated",
    "--target-accuracy", 0.3,
)  # fmt: skip
BENCH = (
    "bench", "--questions", "sentiment", "--words", 5, "--seconds", 0.01, "--jobs", 2,
    "--jobs-per-day", 1000, "--p95-ms", 10**6, "--json", *_MODEL,
)  # fmt: skip


def copy_inputs(folder):
    shutil.copytree(INPUTS, folder, dirs_exist_ok=True)


def classify(*flags):
    result = run(
        "classify", JOB["state"], "-q", INPUTS / "questions.json", "--logits", "--threads", 1, *flags
    )
    return off_the_machine(json.loads(result))


def answer_of(folder):
    image = ("--image", INPUTS / "picture.png") if folder == "lfm2-vl" else ()
    return classify("--model", FIXTURES / "built" / folder, *image)


def off_the_machine(document):
    """With every fingerprint in it made portable."""
    if isinstance(document, list):
        return [off_the_machine(value) for value in document]
    if not isinstance(document, dict):
        return document
    if "runtime" in document:
        return portable(document)
    return {key: off_the_machine(value) for key, value in document.items()}
