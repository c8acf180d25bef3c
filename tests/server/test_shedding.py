"""A full queue's refusal is the same, whether or not it has been through the routes."""

import asyncio
import json
import threading

import pytest

from nimble_worker.server.connections import HttpConnection
from nimble_worker.server.jobs import Jobs
from tests.server.rig import PATIENCE, eventually, job, refusal, status_on

KEY = {"authorization": "Bearer key"}
BODY = json.dumps(job()).encode()
HEAD = b"POST /v1/systemone HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer key\r\nContent-Length: %d\r\n\r\n"


@pytest.fixture
def full(serve, scorer):
    api, held = serve(max_queue=0, api_key="key"), json.dumps(job("hold")).encode()
    with api.connect() as first, api.connect() as second:
        for connection in (first, second):
            connection.sendall(HEAD % len(held) + held)
        eventually(lambda: len(scorer.held) == 2)
        yield api


@pytest.mark.parametrize(
    "path",
    [
        "/v1/systemone",
        "/v1/chat/completions",
        "/v1/decisions",
        "/classify",
        "/",
        "/predict",
        "/tasks/a/predict",
    ],
)
def test_a_plain_request_gets_the_routes_refusal_without_reaching_them(full, scorer, monkeypatch, path):
    headers = KEY | {"x-request-id": "trace-1"}
    with monkeypatch.context() as patched:
        patched.delattr(Jobs, "respond")
        plain = full.http.post(path, content=BODY, headers=headers)
        ids = {full.post(content=BODY, headers=KEY).headers["x-request-id"] for _ in range(2)}
    routed = full.http.post(path, content=iter([BODY]), headers=headers)
    del routed.headers["date"]

    assert plain.status_code == routed.status_code in (429, 503)
    assert (plain.content, dict(plain.headers)) == (routed.content, dict(routed.headers))
    assert (len(ids), full.metric("nimble_jobs_total", outcome="overloaded")) == (2, 4)
    assert refusal(full.post(content=BODY)) == (401, "unauthorized")
    scorer.release()
    eventually(lambda: full.post(content=BODY, headers=KEY).is_success)


def test_a_job_whose_queue_empties_while_its_body_comes_is_answered(full, scorer, monkeypatch):
    # Or a slow machine's next sweep would take it to the routes while the queue is full.
    monkeypatch.setattr(HttpConnection, "drop_if_stalled", lambda *_: None)
    connection = full.connect()
    connection.sendall(HEAD % len(BODY) + BODY[:5])
    assert full.metric("nimble_jobs_in_flight") == 2
    scorer.release()
    eventually(lambda: not full.metric("nimble_jobs_in_flight"))
    connection.sendall(BODY[5:])
    assert status_on(connection) == 200


def test_a_body_that_looks_like_a_request_is_not_taken_for_one(full):
    inner = HEAD % len(BODY) + BODY
    with full.connect() as connection, connection.makefile("rb") as replies:
        connection.sendall((HEAD % len(inner)).replace(b"/v1/systemone", b"/nowhere"))
        assert replies.readline().startswith(b"HTTP/1.1 404")
        connection.sendall(inner)
        full.http.get("/health")
        connection.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
        assert [reply[:3] for reply in replies.read().split(b"HTTP/1.1 ")[1:]] == [b"200"]


def test_of_a_burst_only_as_many_reach_the_routes_as_there_are_places(serve, scorer, monkeypatch):
    api, held = serve(max_queue=1, api_key="key"), json.dumps(job("hold")).encode()
    routed, go_on, respond = [], threading.Event(), Jobs.respond

    async def respond_later(*arguments):
        routed.append(arguments)
        await asyncio.to_thread(go_on.wait, PATIENCE)
        return await respond(*arguments)

    def send():
        (connection := api.connect()).sendall(HEAD % len(held) + held)
        return connection

    monkeypatch.setattr(Jobs, "respond", respond_later)
    leaving, *staying = (send() for _ in range(3))
    eventually(lambda: len(routed) == 3)
    assert (status_on(send()), len(routed)) == (503, 3)
    leaving.close()
    eventually(lambda: len(api.server._jobs.queues.only.expected) == 2)
    go_on.set()
    eventually(lambda: len(scorer.held) == 2 == api.metric("nimble_jobs_in_flight"))
    staying.append(send())
    eventually(lambda: api.metric("nimble_jobs_in_flight") == 3)
    scorer.release()
    assert [*map(status_on, staying)] == [200] * 3


def test_in_a_surge_jobs_get_the_free_places_and_the_rest_are_refused_unopened(serve, scorer, monkeypatch):
    api, held = serve(max_queue=2, api_key="key"), json.dumps(job("hold")).encode()
    is_busy, go_on, enqueue = threading.Event(), threading.Event(), scorer.enqueue

    def keep_the_loop_busy(job):
        is_busy.set()
        go_on.wait(PATIENCE)
        return enqueue(job)

    def send(data):
        (connection := api.connect()).sendall(data)
        return connection

    monkeypatch.setattr(scorer, "enqueue", keep_the_loop_busy)
    first = send(HEAD % len(held) + held)
    assert is_busy.wait(PATIENCE)
    stalled = [send(HEAD % len(held) + b"{") for _ in range(100)]
    surge = [send(HEAD % len(held) + held) for _ in range(20)]
    go_on.set()
    for connection in surge[3:]:
        with connection, connection.makefile("rb") as reply:
            head, body = reply.read().split(b"\r\n\r\n")
        assert b"\r\nconnection: close" in head
        assert json.loads(body)["error"]["code"] == "overloaded"
    scorer.release()
    assert [*map(status_on, [first, *surge[:3]])] == [200] * 4
    for connection in stalled:
        connection.close()
    eventually(lambda: not api.server._jobs.queues.only.expected)
