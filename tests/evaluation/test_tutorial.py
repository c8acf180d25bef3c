"""Runs the tutorial's commands on the default models, and holds its text to what they print."""

import csv
import re
import shlex
import shutil

import pytest

from tests.support import run_command
from tests.test_manual import ROOT, page

ASKING, TRAINING = page("docs/tutorial.md").split("\n## Train on your labels")
NUMBER = re.compile(r"\d+(?:\.\d+)?")


def numbers(line):
    return [float(number) for number in NUMBER.findall(line)]


def is_printed(shown, printed):
    """Another CPU may move a last digit."""
    alike = [line for line in printed if NUMBER.sub("#", line) == NUMBER.sub("#", shown)]
    return any(numbers(line) == pytest.approx(numbers(shown), abs=0.0021) for line in alike)


def blocks(part, language):
    return re.findall(rf"```{language}\n(.*?)```", part, re.DOTALL)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    # As the tutorial says, its figures are fp32's: w8a8's differ in the second decimal between kinds of CPU.
    monkeypatch.setenv("NIMBLE_PRECISION", "fp32")
    monkeypatch.chdir(folder := shutil.copytree(ROOT / "examples" / "export", tmp_path / "export"))
    return folder


def follow(part):
    """Runs a part's commands, which must print what it shows."""
    printed = []
    for line in "".join(blocks(part, "sh")).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        done = run_command(*arguments)
        assert (program, done.returncode) == ("nimble-worker", 0), done.stderr
        printed += done.stdout.splitlines()
    shown = "".join(blocks(part, "text")).splitlines()
    assert [line for line in shown if not is_printed(line, printed)] == []
    return printed


def reviews(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row["team_review"] for row in csv.DictReader(file)]


def test_the_tutorial_goes_from_an_export_to_a_ticket_marked_for_review(real_model, folder):
    real_model(precision="fp32")  # skips if it cannot be downloaded
    (routing,) = blocks(ASKING, "json")
    (folder / "routing.json").write_text(routing)
    printed = follow(ASKING)
    for threshold in re.findall(r'"threshold": ([\d.]+)', routing):
        assert any(f" {threshold}: automates" in line for line in printed)
    assert "<svg" in (folder / "report.html").read_text(encoding="utf-8")
    assert reviews(folder / "answers.csv") == ["false", "false", "true"]


@pytest.mark.real_encoder
def test_the_tutorial_trains_a_model_that_routes_a_german_ticket(folder):
    assert any(line.split()[:2] == ["team", "Delivery"] for line in follow(TRAINING))
    assert reviews(folder / "routed.csv") == ["false", "false", "true"]
