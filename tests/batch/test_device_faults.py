"""A real model in this process, whose device fails for a while."""

from pathlib import Path

import pytest

from nimble_worker.core.errors import ScoringError
from nimble_worker.engine.session import Session
from tests.released.rig import FIXTURES, attempt

BATCH = "batch", "in.txt", "-q", "sentiment", "--model", FIXTURES / "built" / "t5", "--threads", 1, "--resume"


@pytest.mark.parametrize("failures", [2, 20])
def test_resuming_ends_with_the_output_of_a_sound_device(tmp_path, monkeypatch, failures):
    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("".join(f"ticket {number}\n" for number in range(40)))
    run, calls, failing = Session.run, [], range(0)

    def failing_run(*arguments):
        calls.append(None)
        if len(calls) in failing:
            raise ScoringError("the run failed on the device", retryable=True)
        return run(*arguments)

    monkeypatch.setattr(Session, "run", failing_run)
    assert attempt(*BATCH, "-o", "sound.csv").status == 0
    halfway = len(calls) * 3 // 2
    failing = range(halfway, halfway + failures)

    statuses = [attempt(*BATCH, "-o", "out.csv").status]
    assert len(calls) > halfway
    failing = range(0)
    statuses.append(attempt(*BATCH, "-o", "out.csv").status)

    assert statuses in ([[0, 0]] if failures == 2 else [[0, 0], [1, 0], [3, 0]])
    assert Path("out.csv").read_bytes() == Path("sound.csv").read_bytes()
