"""A loaded model's watchdog and canary, under the commands. tests/agent has them under an agent."""

import asyncio
import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from nimble_worker.core.errors import ModelError
from nimble_worker.core.job import parse_job
from nimble_worker.worker.loaded_model import LoadedModel
from tests.rigs.fakes import PATIENCE, FakePipeline, eventually, job_text
from tests.rigs.real_balancer import free_addresses


@pytest.fixture
def start(spawn, tmp_path):
    def command(*arguments, rig="failing_command"):
        program = [sys.executable, "-m", f"tests.rigs.{rig}", *arguments]
        return spawn(program, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])})

    return command


def last_words(process):
    return process.log_path.read_text().splitlines()[-1]


@pytest.mark.parametrize(
    ("state", "code", "reason"), [("hold", "scoring_failed", "hung"), ("drift", None, "answer changed")]
)
def test_serve_exits_with_1_after_a_hung_run_or_a_failed_canary(start, state, code, reason):
    (address,) = free_addresses(1)
    server = start("serve", "--addr", address)
    with httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=PATIENCE) as http:

        def is_ready():
            with suppress(httpx.TransportError):
                return http.get("/ready").is_success

        eventually(is_ready)
        reply = http.post("/v1/systemone", content=job_text(state)).json()

    assert reply.get("error", {}).get("code") == code
    assert server.wait(PATIENCE) == 1
    assert last_words(server).startswith("error: ")
    assert reason in last_words(server)


def test_batch_ends_at_a_hung_run_and_keeps_the_rows_up_to_it(start, tmp_path):
    (tmp_path / "q.json").write_text('{"q": {"type": "noul"}}')
    (tmp_path / "in.txt").write_text("first\nhold\nlast\n")

    run = start("batch", "in.txt", "-q", "q.json", "-o", "out.jsonl")

    assert (run.wait(PATIENCE), "hung" in last_words(run)) == (1, True)
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(row["text"], "answers" in row) for row in rows][:2] == [("first", True), ("hold", False)]


def test_a_row_that_hangs_a_packed_run_costs_batch_two_runs_and_no_other_row(start, routing, tmp_path):
    texts = [f"row {number}" for number in range(60)]
    texts[40] = "hang"
    (tmp_path / "in.txt").write_text("\n".join(texts))
    arguments = "batch", "in.txt", "--model", routing, "--threads", "1", "-o", "out.jsonl", "--resume"

    statuses = [start(*arguments, rig="hanging_encoder").wait(2 * PATIENCE) for _ in range(3)]

    assert statuses == [1, 1, 3]
    assert (tmp_path / "hangs").read_text().split()[1:] == ["1"]
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(row["text"], row.get("error", {}).get("code")) for row in rows] == [
        (text, "job_quarantined" if text == "hang" else None) for text in texts
    ]


@pytest.mark.parametrize("command", ["classify hang", "train in.csv --label-column team --output new"])
def test_classify_and_train_exit_with_1_after_a_hung_run(start, routing, tmp_path, command):
    (tmp_path / "in.csv").write_text(routing.with_name("tickets.csv").read_text() + "hang,billing,no\n")

    run = start(*command.split(), "--model", routing, rig="hanging_encoder")

    assert (run.wait(2 * PATIENCE), "hung" in last_words(run)) == (1, True)
    assert not (tmp_path / "new").exists()


def test_a_model_is_checked_by_its_own_canary():
    async def started_with(canary):
        pipeline = FakePipeline("fake", threading.Event())
        pipeline.canary = parse_job(job_text(canary))
        await (await LoadedModel(pipeline).start()).close()
        return pipeline.started

    assert asyncio.run(started_with("its own")) == ["its own"] * 2
    with pytest.raises(ModelError, match="the canary failed: crash"):
        asyncio.run(started_with("crash"))


def test_stopping_does_not_wait_for_a_first_canary_that_is_still_running():
    release = threading.Event()
    pipeline = FakePipeline("fake", release)
    pipeline.canary = parse_job(job_text("hold"))

    async def stop_while_starting():
        starting = asyncio.create_task(LoadedModel(pipeline).start())
        await asyncio.to_thread(eventually, lambda: pipeline.started)
        starting.cancel()
        await asyncio.wait([starting])

    asyncio.run(stop_while_starting())
    assert not pipeline.tickets[0].done()
    release.set()
