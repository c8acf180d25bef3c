import json
import os
import subprocess
import sys
from pathlib import Path

REFERENCE = json.loads((Path(__file__).parent / "fixtures" / "reference.json").read_text())


def logits_of(classifier, job):
    result = classifier.classify(job["state"], job["questions"], logits=True)
    return {key: list(answer.logits.values()) for key, answer in result.answers.items()}


def largest_gap(found, expected):
    assert list(found) == list(expected)
    return max(abs(a - b) for key in expected for a, b in zip(found[key], expected[key], strict=True))


def command(*arguments):
    return [sys.executable, "-m", "nimble_worker", *map(str, arguments)]


def run_command(*arguments, stdin=b"", **environment):
    done = subprocess.run(command(*arguments), input=stdin, capture_output=True, env=os.environ | environment)
    return subprocess.CompletedProcess(done.args, done.returncode, done.stdout.decode(), done.stderr.decode())


def decision(answer):
    if answer.type == "noul":
        return answer.noul > 0.5
    if answer.type == "choice":
        return answer.choice
    return int(max(answer.probabilities, key=answer.probabilities.get))
