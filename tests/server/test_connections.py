import logging
import socket

import pytest

from nimble_worker.server import connections
from tests.server.rig import eventually, job, status_on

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
