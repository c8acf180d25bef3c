"""Runs the tutorial's commands on the default model, and holds its text to what they print."""

import csv
import re
import shlex
import shutil

import pytest

from tests.support import run_command
from tests.test_manual import ROOT, blocks

NUMBER = re.compile(r"\d+(?:\.\d+)?")


def numbers(line):
    return [float(number) for number in NUMBER.findall(line)]


def is_printed(shown, printed):
    """Another CPU may move a last digit."""
    alike = [line for line in printed if NUMBER.sub("#", line) == NUMBER.sub("#", shown)]
    return any(numbers(line) == pytest.approx(numbers(shown), abs=0.0021) for line in alike)


def test_the_tutorial_goes_from_an_export_to_a_ticket_marked_for_review(real_model, tmp_path, monkeypatch):
    real_model(precision="fp32")  # skips if it cannot be downloaded
    # As the tutorial says, its figures are fp32's: w8a8's differ in the second decimal between kinds of CPU.
    monkeypatch.setenv("NIMBLE_PRECISION", "fp32")
    folder = shutil.copytree(ROOT / "examples" / "export", tmp_path / "export")
    monkeypatch.chdir(folder)
    (routing,) = blocks("docs/tutorial.md", "json")
    (folder / "routing.json").write_text(routing)

    printed = []
    for block in blocks("docs/tutorial.md", "sh"):
        program, *arguments = shlex.split(block.replace("\\\n", ""))
        done = run_command(*arguments)
        assert (program, done.returncode) == ("nimble-worker", 0), done.stderr
        printed += done.stdout.splitlines()

    shown = "".join(blocks("docs/tutorial.md", "text")).splitlines()
    assert [line for line in shown if not is_printed(line, printed)] == []
    for threshold in re.findall(r'"threshold": ([\d.]+)', routing):
        assert any(f" {threshold}: automates" in line for line in printed)
    assert "<svg" in (folder / "report.html").read_text(encoding="utf-8")
    with (folder / "answers.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["team_review"] for row in csv.DictReader(file)] == ["false", "false", "true"]
