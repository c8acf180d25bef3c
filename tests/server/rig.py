"""A real server on loopback, and a pipeline whose timing the tests control."""

import asyncio
import base64
import json
import socket
import threading
import time

import httpx
from prometheus_client.parser import text_string_to_metric_families

from nimble_worker.batch import uploads
from nimble_worker.core.answers import answer_job
from nimble_worker.core.calibration import Calibration
from nimble_worker.core.result import Fingerprint, Result, Usage
from nimble_worker.core.settings import Settings
from nimble_worker.server.server import Server
from nimble_worker.worker.canary import CANARY
from nimble_worker.worker.pipelines import Pipelines
from nimble_worker.worker.router import ModelPool
from nimble_worker.worker.ticket import Ticket

PATIENCE = 60
QUESTIONS = {"q": {"type": "noul", "instructions": "Is it so?"}}
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


def image_part(data=PIXEL):
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"},
    }


def job(state="hello"):
    return {"state": state, "questions": QUESTIONS}


def eventually(probe):
    deadline = time.monotonic() + PATIENCE
    while not (value := probe()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


class FakePipeline:
    """An option's logit is its position. A state that starts with "hold" waits for `release`."""

    jobs_per_run, questions, is_task = 1, (), False

    name, lanes, canary = "fake", 1, CANARY
    fingerprint = Fingerprint(**dict.fromkeys(Fingerprint.model_fields, "fake"))

    def __init__(self):
        self.jobs, self.held, self.error, self.closed = [], [], None, False
        self._released = False

    def enqueue(self, job):
        future = Ticket()
        if job is not self.canary:
            self.jobs.append(job)
        logits = [range(len(question.options)) for question in job.questions]
        result = Result(
            model=self.name,
            answers=answer_job(job, logits, Calibration()),
            usage=Usage(input_tokens=7),
            fingerprint=self.fingerprint,
        )
        if self.error:
            future.set_exception(self.error)
        elif str(job.state).startswith("hold") and not self._released:
            self.held.append((future, result))
        else:
            future.set_result(result)
        return future

    def release(self):
        self._released = True
        for future, result in self.held:
            if not future.done() and future.set_running_or_notify_cancel():
                future.set_result(result)

    def close(self):
        self.closed = True


class Running:
    def __init__(self, load, **settings):
        async def open_scorer():
            loaded = await asyncio.to_thread(load)
            return await ModelPool().start(loaded if isinstance(loaded, Pipelines) else Pipelines.of(loaded))

        self.server = Server(open_scorer, Settings(addr="127.0.0.1:0", **settings), uploads.ROUTES)
        self.url = self.server.url
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)
        self._thread = threading.Thread(target=lambda: asyncio.run(self.server.run()), daemon=True)
        self._thread.start()

    def when_ready(self):
        eventually(lambda: self.http.get("/ready").is_success)
        return self

    def post(self, document=None, **options):
        return self.http.post("/v1/systemone", json=document, **options)

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), PATIENCE)

    def begin(self, document, unsent=0):
        """A request on a connection of its own, whose reply is not waited for."""
        body, connection = json.dumps(document).encode(), self.connect()
        head = (
            f"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body) + unsent}\r\n\r\n"
        )
        connection.sendall(head.encode() + body)
        return connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = [s.value for f in families for s in f.samples if (s.name, s.labels) == (name, labels)]
        return value

    def stop(self):
        self.http.close()
        self.server.stop()
        self._thread.join(PATIENCE)
        assert not self._thread.is_alive()


def status_on(connection):
    with connection, connection.makefile("rb") as reply:
        return int(reply.readline().split()[1])


def refusal(response):
    assert response.headers["x-typesafe-request-id"]
    return response.status_code, response.json()["error"]["code"]
