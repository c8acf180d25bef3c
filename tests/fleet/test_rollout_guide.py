"""The operations guide's own commands, on tiny models, while clients that never retry use the gateway."""

import json
import os
import re
import shlex
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from benchmarks.fleet_rig import Fleet
from nimble_worker.core.question_sets import questions_document
from tests.rigs.own_models import run_command
from tests.test_manual import ROOT, page

pytestmark = pytest.mark.paddler

GUIDE = page("docs/operations.md").split("## Ship a task and roll it back")[1].split("\n## ")[0]
TEXT = "Where is my parcel?"


@contextmanager
def traffic(fleet, gateway, job):
    """Yields the results so far. Every reply must be one."""
    results, done = [], threading.Event()

    def client():
        while not done.wait(0.03):
            reply = fleet.http.post(f"{gateway.url}/v1/systemone", json={"state": TEXT, **job})
            assert reply.is_success, reply.text
            results.append(reply.json())

    def until_next():
        count = len(results) + 2
        fleet.until(lambda: len(results) >= count or running.done(), "a job is answered")
        return results

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(client)
        try:
            yield until_next
        finally:
            done.set()
    running.result()


def test_tasks_ship_and_roll_back_to_their_old_bits_with_no_failed_job(
    bare_encoder, tiny_llama, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(ROOT / "examples" / "export", tmp_path / "export"))
    deploy, retrain, roll_back = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
    printed = []

    def follow(block):
        tiny = {"minilm": bare_encoder, "flan-t5-base": tiny_llama, "127.0.0.1:8061": fleet.inference}
        for program, *arguments in map(shlex.split, block.splitlines()):
            if program == "nimble-worker":
                run_command(*(tiny.get(word, word) for word in arguments))
            else:
                subprocess.run([program, *arguments], check=True)
            printed.append(capsys.readouterr().out)
        return printed[-len(block.splitlines()) :]

    with Fleet(os.environ["PADDLER_BINARY"], folder=tmp_path) as fleet:
        for _ in range(2):
            fleet.add_worker("--threads", 1, delay=None, model=tiny_llama, slots=4)
        gateway = fleet.add_gateway()
        monkeypatch.setenv("NIMBLE_MANAGEMENT_ADDR", fleet.management)
        fleet.await_serving(2)
        # This job suits the workers' own model too.
        with traffic(
            fleet, gateway, {"model": "mood", "questions": questions_document("sentiment")}
        ) as moods:
            own = moods()[0]
            *_, deployed, first = follow(deploy)
            with traffic(fleet, gateway, {"model": "team"}) as teams:
                old = teams()[0]
                _, _, compared, foreseen, applied, verified = follow(retrain)
                new = teams()[-1]
                undone, last = follow(roll_back)
                restored = teams()[-1]
            packed = moods()[-1]
            (to_their_own,) = follow("nimble-worker fleet rollback")
            assert moods()[-1] == own != packed

    assert all(f"  added {name}\n" in deployed for name in ("mood", "refund", "team"))
    assert "flip" in compared
    assert foreseen.endswith("To change:\n  changed team: head\nNothing was stored.\n")
    assert "The workers report:\n  changed team: head\nAll 2" in applied
    assert re.findall(r"^(\w+):$", verified, re.MULTILINE) == ["mood", "refund", "team"]
    assert "The workers report:\n  changed team: head\nAll 2" in undone
    assert new["answers"] != old["answers"]
    assert (restored, json.loads(last)) == (old, json.loads(first))
    assert f"back to their own --model, {tiny_llama} (worker-1, worker-2)" in to_their_own
    assert all(shown in "".join(printed) for shown in re.findall(r"```text\n(.*?)```", GUIDE, re.DOTALL))
