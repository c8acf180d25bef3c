import json
import signal
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.server.rig import PATIENCE, QUESTIONS, eventually, job, status_on
from tests.support import command, run_command

BODY = json.dumps(job()).encode()


@contextmanager
def serving(model):
    arguments = command("serve", "--addr", "127.0.0.1:0", "--model", model, "--threads", 1)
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
