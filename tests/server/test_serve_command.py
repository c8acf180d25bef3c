import json
import signal
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from benchmarks.fleet_rig import free_addresses
from tests.server.rig import PATIENCE, QUESTIONS, eventually, job, status_on
from tests.support import command, run_command

BODY = json.dumps(job()).encode()

# Once the file exists, a run never returns.
HANGING = """
import os, threading
from nimble_worker.cli.main import main
from nimble_worker.engine.session import Session
from nimble_worker.worker import loaded_model, watchdog

def run(*arguments, run=Session.run, **options):
    if os.path.exists({path!r}):
        os.remove({path!r})
        threading.Event().wait()
    return run(*arguments, **options)

Session.run = run
loaded_model.WatchdogTiming = lambda: watchdog.WatchdogTiming(tick=0.05, hung_after={hung_after})
watchdog._SLOWDOWN = 0
main()
"""


@contextmanager
def serving(model, *flags, program=None):
    arguments = command("serve", "--addr", "127.0.0.1:0", "--model", model, "--threads", 1, *flags)
    if program:
        arguments[1:3] = "-c", program
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = json.loads(process.stderr.readline())["url"]
            eventually(lambda: httpx.get(f"{url}/ready", timeout=PATIENCE).is_success)
            yield process, url
        finally:
            process.kill()


def accepted_request(url):
    """The server has asked for its body, so it has let the request in."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), PATIENCE)
    head = "POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\n"
    connection.sendall(f"{head}Content-Length: {len(BODY)}\r\n\r\n".encode())
    assert connection.recv(1024).startswith(b"HTTP/1.1 100")
    return connection


def terminate(process, url):
    def has_stopped_listening():
        try:
            return not httpx.get(f"{url}/health", timeout=PATIENCE)
        except httpx.TransportError:
            return True

    process.send_signal(signal.SIGTERM)
    eventually(has_stopped_listening)


def test_sigterm_finishes_an_accepted_request_and_exits_cleanly(tiny_llama, classifier):
    with serving(tiny_llama) as (process, url):
        answer = httpx.post(f"{url}/v1/systemone", content=BODY, timeout=PATIENCE)
        assert answer.text == classifier.classify("hello", QUESTIONS).to_json()
        connection = accepted_request(url)
        terminate(process, url)
        connection.sendall(BODY)
        assert (status_on(connection), process.wait(PATIENCE)) == (200, 0)


@pytest.mark.parametrize("is_noticed", [True, False])
def test_a_hung_server_refuses_its_open_requests_and_ends(tiny_llama, tmp_path, is_noticed):
    hang = tmp_path / "hang"
    program = HANGING.format(path=str(hang), hung_after=2 if is_noticed else 600)
    with serving(tiny_llama, "--drain-grace-seconds", 0.1, program=program) as (process, url):
        hung, uploading = accepted_request(url), accepted_request(url)
        hang.touch()
        hung.sendall(BODY)
        eventually(lambda: not hang.exists())
        if not is_noticed:
            process.send_signal(signal.SIGTERM)

        assert (status_on(hung) in (500, 503), status_on(uploading)) == (True, 503)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{url}/health")
        assert process.wait(PATIENCE) == 1
        assert ("hung" if is_noticed else "time to stop") in process.stderr.read().splitlines()[-1]


def test_a_second_signal_ends_it_at_once(tiny_llama):
    with serving(tiny_llama) as (process, url), accepted_request(url):
        terminate(process, url)
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 143


@pytest.mark.parametrize(("addr", "says"), [("0.0.0.0:0", "--allow-unauthenticated"), ("8070", "HOST:PORT")])
def test_a_bad_address_is_refused_before_a_model_loads(addr, says, tmp_path):
    done = run_command("serve", "--addr", addr, "--model", tmp_path)
    assert (done.returncode, says in done.stderr) == (2, True)


def test_a_taken_port_is_named(api, tmp_path):
    done = run_command("serve", "--addr", api.url.removeprefix("http://"), "--model", tmp_path)
    assert (done.returncode, "already in use" in done.stderr) == (2, True)


def test_a_model_that_cannot_load_stops_the_server(tmp_path):
    done = run_command("serve", "--addr", "127.0.0.1:0", "--model", tmp_path)
    assert done.returncode != 0
    assert done.stderr.splitlines()[-1].startswith("error: ")


def test_a_gateway_says_that_it_applies_no_calibration(start_gateway):
    (nowhere,) = free_addresses(1)
    gateway = start_gateway("--balancer", nowhere, "--calibration", "fit.json", "--strict-model")
    eventually(lambda: "--strict-model has no effect" in gateway.log_path.read_text())
    assert "--calibration has no effect" in gateway.log_path.read_text()
