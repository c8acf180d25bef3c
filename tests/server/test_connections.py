import errno
import logging
import socket
import sys
import threading
from contextlib import ExitStack, suppress

import pytest

from nimble_worker.server import connections, listener
from nimble_worker.server.jobs import Jobs
from tests.server.rig import PATIENCE, eventually, job, status_on

CHUNKED = b"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
# Its legend makes the reply larger than the sockets' buffers.
LONG_REPLY = {"state": "hello", "questions": {"q": {"type": "score", "criteria": ["x" * 7 * 2**20]}}}


def rest_of(connection):
    with connection, connection.makefile("rb") as stream:
        return stream.read()


@pytest.mark.parametrize("sent", [b"", b"POST /v1/syst"])
def test_a_connection_whose_headers_never_come_is_closed(api, monkeypatch, sent):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.2)
    connection = api.connect()
    connection.sendall(sent)
    assert rest_of(connection) == b""


def test_a_job_may_take_longer_than_a_connection_may_be_idle(api, scorer, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.5)
    waiting = api.begin(job("hold"))
    eventually(lambda: scorer.held)
    assert rest_of(api.connect()) == b""
    scorer.release()
    assert status_on(waiting) == 200


@pytest.mark.parametrize("requests", [1, 2])
def test_a_client_that_does_not_read_cannot_keep_the_server_from_stopping(api, scorer, monkeypatch, requests):
    monkeypatch.setattr(connections, "STOPPING_SECONDS", 0.05)
    with api.begin(LONG_REPLY) as connection:
        if requests == 2:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert connection.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        api.stop()
        assert scorer.closed


@pytest.mark.parametrize(("after_the_reply", "status"), [(False, b"400"), (True, b"404")])
def test_a_broken_body_gets_one_reply_and_no_traceback(api, caplog, after_the_reply, status):
    connection = api.connect()
    if after_the_reply:
        connection.sendall(CHUNKED)
        connection.recv(1, socket.MSG_PEEK)
    connection.sendall((b"" if after_the_reply else CHUNKED) + b"not a chunk\r\n")

    replies = rest_of(connection).split(b"HTTP/1.1 ")[1:]
    api.stop()
    assert [reply[:3] for reply in replies] == [status]
    assert [record for record in caplog.records if record.levelno >= logging.ERROR] == []


def is_open(connection):
    connection.setblocking(False)
    with suppress(ConnectionResetError):
        try:
            while connection.recv(2**20):
                pass
        except BlockingIOError:
            return True
    return False


@pytest.mark.parametrize(
    "stall",
    [lambda api: api.connect(), lambda api: api.begin(job(), unsent=1)],
    ids=["idle", "uploading"],
)
def test_at_the_limit_stalled_connections_make_way_and_a_running_job_does_not(
    serve, scorer, monkeypatch, caplog, stall
):
    monkeypatch.setattr(listener, "_within_descriptors", lambda _: 4)
    monkeypatch.setattr(connections, "IDLE_SECONDS", 600)
    api = serve()
    running = api.begin(job("hold"))
    eventually(lambda: scorer.held)
    with ExitStack() as held:
        stalled = [held.enter_context(stall(api)) for _ in range(6)]
        assert status_on(api.begin(job())) == 200
        assert sum(map(is_open, stalled)) <= 3
    scorer.release()
    assert status_on(running) == 200
    assert len([record for record in caplog.records if "connections" in record.message]) == 1


def test_unread_replies_share_a_bounded_memory(api, monkeypatch):
    monkeypatch.setattr(connections, "MAX_UNREAD_BYTES", 2**20)
    with api.begin(LONG_REPLY) as first:
        assert first.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        assert len(api.post(LONG_REPLY).content) > 7 * 2**20
        with suppress(ConnectionResetError):
            assert len(rest_of(first)) < 7 * 2**20


def test_a_lack_of_descriptors_is_logged_once_and_passes(api, monkeypatch, caplog):
    accept, failures = socket.socket.accept, []

    def fail_at_first(self):
        if len(failures) < 5:
            failures.append(self)
            raise OSError(errno.EMFILE, "Too many open files")
        return accept(self)

    monkeypatch.setattr(socket.socket, "accept", fail_at_first)
    assert status_on(api.begin(job())) == 200
    assert [record.reason for record in caplog.records if record.levelno >= logging.WARNING] == [
        "Too many open files"
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of a hang-up behind unread bytes")
def test_a_backlog_of_abandoned_requests_is_not_read(api, monkeypatch):
    blocked, go_on, routed, respond = threading.Event(), threading.Event(), [], Jobs.respond

    def block_the_loop(*arguments):
        routed.append(arguments)
        blocked.set()
        go_on.wait(PATIENCE)
        return respond(*arguments)

    monkeypatch.setattr(Jobs, "respond", block_the_loop)
    first = api.begin(job())
    blocked.wait(PATIENCE)
    for _ in range(20):
        api.begin(job()).close()
    last = api.begin(job())
    go_on.set()
    assert (status_on(first), status_on(last)) == (200, 200)
    assert len(routed) <= 3
