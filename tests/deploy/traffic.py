"""Clients of a gateway that never retry."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.deploy.files import ROOT

_SENTIMENT = json.loads((ROOT / "nimble_worker" / "core" / "presets" / "sentiment.json").read_text())


def ask(stack, key=None):
    return stack.http.post(
        f"http://{stack.address('gateway', 8070)}/v1/systemone",
        json={"state": "Good.", "questions": _SENTIMENT},
        headers={"Authorization": f"Bearer {key}"} if key else {},
    )


@contextmanager
def traffic(stack, key=None, clients=4):
    """Yields the replies so far. Every one must be an answer."""
    replies, done = [], threading.Event()

    def client():
        while not done.is_set():
            replies.append(ask(stack, key))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield replies
        finally:
            done.set()
    for future in running:
        future.result()
    assert [reply.text for reply in replies if not reply.is_success] == []
