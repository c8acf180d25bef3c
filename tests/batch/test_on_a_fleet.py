"""`batch --balancer`, through a real balancer to real agents over fake pipelines."""

import asyncio
import json
import signal

import pytest

from nimble_worker.batch.concurrency import ConcurrencyLimit
from nimble_worker.batch.queue_watch import QueueWatch
from nimble_worker.core.question_sets import load_questions
from nimble_worker.paddler.endpoint import Endpoint
from tests.rigs.fakes import PATIENCE, eventually, job_text
from tests.support import command

pytestmark = pytest.mark.paddler


@pytest.fixture
def start_batch(tmp_path, spawn):
    """Of `texts`, into one output. A fake pipeline holds a text that starts with "hold"."""
    (tmp_path / "q.json").write_text('{"q": {"type": "noul"}}')

    def start(balancer, texts, *flags):
        (tmp_path / "in.txt").write_text("\n".join(texts))
        arguments = "batch", "in.txt", "-q", "q.json", "-o", "out.jsonl", "--balancer", balancer.inference
        return spawn(command(*arguments, *flags), cwd=tmp_path)

    return start


@pytest.fixture
def answered(tmp_path):
    def texts():
        lines = (tmp_path / "out.jsonl").read_text().splitlines() if (tmp_path / "out.jsonl").exists() else []
        return [row["text"] if "answers" in row else row["error"] for row in map(json.loads, lines)]

    return texts


def numbered(word, count):
    return [f"{word} {number}" for number in range(count)]


def rows_sent_to(worker):
    return [state for state in worker.pipeline.submitted if state[-1].isdigit()]


def test_a_killed_run_resumes_on_its_own_fingerprint_alone(balancer, start_worker, start_batch, answered):
    texts = [*numbered("row", 5), "hold 5", *numbered("later", 10)]
    first = start_worker(balancer, model="first")
    balancer.await_slots(2)
    run = start_batch(balancer, texts)
    eventually(lambda: answered() == texts[:5])
    run.kill()
    first.release.set()
    first.stop()
    balancer.await_slots(0)
    other = start_worker(balancer, model="other")
    other.release.set()
    balancer.await_slots(2)
    refused = start_batch(balancer, texts, "--resume")
    assert refused.wait(PATIENCE) == 2
    assert "model has changed" in refused.log_path.read_text()
    again = start_worker(balancer, model="first")
    again.release.set()
    balancer.await_slots(4)
    assert start_batch(balancer, texts, "--resume").wait(PATIENCE) == 0
    assert (answered(), sorted(rows_sent_to(again)), rows_sent_to(other)) == (texts, sorted(texts[5:]), [])


def test_an_outage_is_waited_out_and_writes_no_error_row(balancer, start_worker, start_batch, answered):
    texts = [*numbered("row", 3), *numbered("hold", 6)]
    worker = start_worker(balancer)
    balancer.await_slots(2)
    run = start_batch(balancer, texts)
    eventually(lambda: "hold 0" in worker.pipeline.started)
    balancer.kill()
    worker.release.set()
    eventually(lambda: "waiting for the fleet" in run.log_path.read_text())
    balancer.start()
    assert (run.wait(PATIENCE), answered()) == (0, texts)


def test_a_run_ends_at_ctrl_c_or_after_its_longest_wait(balancer, start_worker, start_batch, answered):
    texts = ["row 0", "hold 1"]
    worker = start_worker(balancer)
    balancer.await_slots(2)
    run = start_batch(balancer, texts)
    eventually(lambda: answered() == texts[:1] and "hold 1" in worker.pipeline.started)
    run.send_signal(signal.SIGINT)
    assert run.wait(PATIENCE) == 130
    assert "Traceback" not in run.log_path.read_text()
    balancer.kill()
    run = start_batch(balancer, texts, "--resume", "--max-wait", 0)
    assert (run.wait(PATIENCE), answered()) == (1, texts[:1])
    assert "gave up on the fleet" in run.log_path.read_text()


@pytest.mark.parametrize("counted", [False, True], ids=["--max-in-flight", "--management-addr"])
def test_a_run_takes_its_share_of_the_slots_and_no_more(
    balancer, start_worker, start_batch, answered, counted
):
    worker = start_worker(balancer, slots=12)
    balancer.await_slots(12)
    flags, share = (("--management-addr", balancer.management), 6) if counted else (("--max-in-flight", 2), 2)
    run = start_batch(balancer, numbered("hold", 20), *flags)
    eventually(lambda: len(rows_sent_to(worker)) >= share)
    # Each of these is a chance for the run to take more.
    for _ in range(10):
        assert "error" in balancer.ask("{")
    assert len(rows_sent_to(worker)) == share
    worker.release.set()
    assert (run.wait(PATIENCE), answered()) == (0, numbered("hold", 20))


@pytest.mark.parametrize("management", ["none", "there", "absent"])
def test_a_run_yields_for_as_long_as_live_jobs_queue(balancer, start_worker, management):
    # With questions for plain text, so that a probe taken for text would be scored.
    worker = start_worker(balancer, questions=load_questions("sentiment"))
    balancer.await_slots(2)
    address = {"none": None, "there": balancer.management, "absent": balancer.openai}[management]
    pace = ConcurrencyLimit(8)

    async def until(condition):
        await asyncio.to_thread(eventually, condition)

    async def scene():
        watch = QueueWatch([balancer.inference], address and Endpoint.at(address), pace, lambda: None)
        watching = asyncio.create_task(watch.run())
        live = asyncio.gather(*(asyncio.to_thread(balancer.ask, job_text("hold")) for _ in range(3)))
        await until(lambda: worker.pipeline.started.count("hold") == 2 and pace.is_yielding)
        worker.release.set()
        await until(lambda: not pace.is_yielding)
        assert ["answers" in reply for reply in await live] == [True] * 3
        watching.cancel()

    asyncio.run(scene())
    assert {state for state in worker.pipeline.submitted if not state.startswith("I was")} == {"hold"}
