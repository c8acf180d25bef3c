"""A damaged cache, and a disk that takes nothing."""

import errno
import json
import logging
import os
import subprocess
import sys

import pytest

from nimble_worker import Classifier
from nimble_worker.graph.weights_file import WeightsFile
from tests.rigs.fakes import eventually


@pytest.mark.parametrize("manifest", ["{}", '{"format": 2}', '{"format": 1}', "[]", ""])
def test_a_cached_manifest_that_cannot_be_read_is_built_again(tiny_llama, tmp_path, manifest):
    Classifier(tiny_llama, cache_dir=tmp_path).close()
    (path,) = tmp_path.glob("built/*/nimble-worker.json")
    sound = path.read_text()
    path.write_text(manifest)
    Classifier(tiny_llama, cache_dir=tmp_path).close()
    assert path.read_text() == sound


def test_an_agent_outlasts_a_full_disk_and_logs_it_once(
    listener, start_worker, tiny_llama, tmp_path, monkeypatch, caplog
):
    tries = []

    def full(*_):
        tries.append(None)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def build(_):
        Classifier(tiny_llama, cache_dir=tmp_path, threads=3).close()

    caplog.set_level(logging.INFO, "nimble_worker")
    monkeypatch.setattr(WeightsFile, "write", full)
    start_worker(listener, before_load={"configured": build}, longest_load_retry=0.05)
    peer = listener.greet()
    peer.until_status(state_application_status="AttemptedAndRetrying")
    assert "No space left" in json.dumps(peer.status["issues"])
    eventually(lambda: len(tries) >= 3)
    monkeypatch.undo()

    peer.until_serving()
    for event in ("loading model", "building the model", "model failed to load"):
        assert sum(message.startswith(event) for message in caplog.messages) == 1
    assert [record.threads for record in caplog.records if record.msg == "model on its device"] == [3]


@pytest.mark.parametrize("log", ["full disk", "closed pipe"])
def test_a_log_that_cannot_be_written_fails_no_job(tiny_llama, tmp_path, log):
    (tmp_path / "q.json").write_text('{"q": {"type": "noul"}}')
    (tmp_path / "in.txt").write_text("first\nlast\n")
    if log == "full disk":
        stderr = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, stderr = os.pipe()
        os.close(reader)
    flags = f"{tmp_path}/in.txt -q {tmp_path}/q.json -o {tmp_path}/out.jsonl --model {tiny_llama}"
    done = subprocess.run([sys.executable, "-m", "nimble_worker", "batch", *flags.split()], stderr=stderr)
    os.close(stderr)
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (done.returncode, ["answers" in row for row in rows]) == (0, [True, True])
