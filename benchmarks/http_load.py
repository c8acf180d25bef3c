"""`serve` in a process of its own, and clients on bare sockets: an HTTP library costs more than a refusal."""

import json
import os
import random
import re
import selectors
import socket
import statistics
import subprocess
import sys
import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx
import psutil

TEXT = "My card was charged twice for one invoice, and nobody has answered my mail."
LABELLED = Path(__file__).parents[1] / "examples" / "export" / "april.csv"
_LENGTH = re.compile(rb"content-length: (\d+)")
_COMMAND = (sys.executable, "-m", "nimble_worker")


def command(*arguments):
    subprocess.run([*_COMMAND, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def train(output, encoder, labelled=LABELLED):
    columns = "--text-column", "Text", "--label-column", "Team"
    command("train", labelled, *columns, "--model", encoder, "--output", output)


@dataclass(frozen=True)
class Ask:
    """A request, and the answer that it gets alone."""

    request: bytes
    solo_answer: bytes

    @classmethod
    def of(cls, url, job):
        body = json.dumps(job).encode()
        solo = httpx.post(f"{url}/v1/systemone", content=body, timeout=None, trust_env=False)
        head = b"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)
        return cls(head + body, solo.raise_for_status().content)

    def outcome(self, head, body):
        if head.startswith(b"HTTP/1.1 200") and body == self.solo_answer:
            return "answered"
        return "refused" if head.startswith(b"HTTP/1.1 503") and b"retry-after" in head else "failed"


class Reply(NamedTuple):
    ask: Ask
    outcome: str
    sent: float
    ended: float


class Clients:
    """A request takes an idle connection, or else opens one, so it never waits for another."""

    def __init__(self, url, patience=float("inf"), *, keeps_connections=True):
        self._address = urlsplit(url).hostname, urlsplit(url).port
        self._patience, self._keeps = patience, keeps_connections
        self._selector = selectors.DefaultSelector()
        self._idle, self._oldest_first = [], deque()
        # By connection: what was asked, when, and the reply so far.
        self.open = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in [*self._idle, *self.open]:
            self._close(connection)
        self._selector.close()

    def send(self, ask):
        sent = perf_counter()
        if self._idle:
            connection = self._idle.pop()
        else:
            connection = socket.create_connection(self._address)
            self._selector.register(connection, selectors.EVENT_READ)
        connection.sendall(ask.request)
        self.open[connection] = state = [ask, sent, b""]
        self._oldest_first.append((connection, state))

    def replies(self, wait):
        """Those that come within `wait` seconds, and those that are given up on."""
        for key, _ in self._selector.select(wait):
            if (connection := key.fileobj) not in self.open:
                self._idle.remove(connection)
                self._close(connection)
            elif outcome := self._read(connection):
                yield self._end(connection, outcome)
        while self._oldest_first:
            connection, state = self._oldest_first[0]
            if self.open.get(connection) is state:
                if perf_counter() < state[1] + self._patience:
                    break
                yield self._end(connection, "gave_up")
            self._oldest_first.popleft()

    def _read(self, connection):
        state = self.open[connection]
        try:
            data = connection.recv(2**16)
        except ConnectionError:
            return "failed"
        state[2] += data
        head, is_whole, body = state[2].partition(b"\r\n\r\n")
        if is_whole and len(body) >= int(_LENGTH.search(head)[1]):
            return state[0].outcome(head, body)
        return None if data else "failed"

    def _end(self, connection, outcome):
        ask, sent, reply = self.open.pop(connection)
        if self._keeps and outcome in ("answered", "refused") and b"\r\nconnection: close" not in reply:
            self._idle.append(connection)
        else:
            self._close(connection)
        return Reply(ask, outcome, sent, perf_counter())

    def _close(self, connection):
        self._selector.unregister(connection)
        connection.close()


def at_random(clients, ask, rate, seconds):
    """Sends `rate` requests a second, whatever becomes of the others. Yields all replies meanwhile."""
    chance, due = random.Random(0), perf_counter()
    end = due + seconds
    while (now := perf_counter()) < end:
        # A few at a time, or a sender that fell behind would open a connection for each.
        for _ in range(32):
            if due > now:
                break
            clients.send(ask)
            due += chance.expovariate(rate)
        yield from clients.replies(max(0, due - perf_counter()))


def milliseconds(replies, *percents):
    times = [1000 * (reply.ended - reply.sent) for reply in replies]
    cuts = statistics.quantiles(times, n=100, method="inclusive") if len(times) > 1 else [None] * 99
    return {f"p{percent}_ms": cuts[percent - 1] for percent in percents}


@contextmanager
def serving(*flags, cores=None):
    """Gives its URL and process. With `cores`, it runs on those alone."""
    arguments = [*_COMMAND, "serve", "--addr", "127.0.0.1:0", *map(str, flags)]
    pin = cores and (lambda: os.sched_setaffinity(0, cores))
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=pin) as process:
        try:
            for line in process.stderr:
                sys.stderr.write(line)
                if '"event": "started"' in line:
                    break
            else:
                sys.exit("the server did not start")
            threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
            yield json.loads(line)["playground"], psutil.Process(process.pid)
        finally:
            process.terminate()
            process.wait()
