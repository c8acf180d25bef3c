"""Losing the balancer and finding it again."""

import logging
import socket
import threading
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import psutil
import pytest

from nimble_worker.agent.timing import ReconnectBackoff, Timing
from tests.rigs.fakes import eventually, job_text
from tests.rigs.listener import Listener


def test_delays_double_to_fifteen_seconds_and_only_a_healthy_connection_resets_them():
    reconnects = ReconnectBackoff(Timing())
    answered_for = [0, 0, 9.9, 0, 0, 0, 0, 10, 0]
    assert [reconnects.delay(seconds, jitter=1) for seconds in answered_for] == [
        0.5,
        1,
        2,
        4,
        8,
        15,
        15,
        0.5,
        1,
    ]
    assert reconnects.delay(0, jitter=0) == 1


@pytest.fixture
def delays(caplog):
    caplog.set_level(logging.WARNING, "nimble_worker")
    return lambda: [record.retry_seconds for record in caplog.records if hasattr(record, "retry_seconds")]


@pytest.mark.parametrize(("healthy_after", "is_reset"), [(600, False), (0.001, True)])
def test_a_registration_does_not_reset_the_delay_but_a_spell_of_answered_pings_does(
    listener, start_worker, delays, healthy_after, is_reset
):
    timers = {"first_retry": 0.04, "longest_reconnect": 9, "ping_interval": 0.01}
    worker = start_worker(listener, healthy_after=healthy_after, **timers)
    for _ in range(3):
        peer = listener.greet().until_serving()
        eventually(lambda: worker.agent._connection.answered_for > 0.001)
        peer.socket.close()

    eventually(lambda: len(delays()) == 3)
    assert delays()[2] <= 0.04 if is_reset else delays()[2] >= 0.08


def test_many_reconnects_keep_the_model_and_leak_no_socket(listener, start_worker):
    def drop(number):
        peer = listener.greet().until_serving()
        peer.send(peer.prompt("a", job_text()))
        if number % 2:
            peer.socket.close()
        else:
            peer.socket.socket.shutdown(socket.SHUT_RDWR)

    worker = start_worker(listener, first_retry=0.001, longest_reconnect=0.001)
    listener.greet().until_serving().socket.close()
    peer = listener.greet().until_serving()
    before = psutil.Process().num_fds()
    peer.socket.close()

    for number in range(20):
        drop(number)

    assert "answers" in listener.greet().until_serving().ask("last")
    eventually(lambda: psutil.Process().num_fds() <= before)
    assert (len(worker.pipelines), worker.observer.events.count("reconnected")) == (1, 22)


class Relay:
    """Passes bytes to and from a listener. Once frozen it reads none, and closes nothing."""

    def __init__(self, listener, sockets):
        self._server = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._listener, self._sockets = listener, sockets
        self.management = f"127.0.0.1:{self._server.getsockname()[1]}"

    def accept(self):
        """Returns the event that freezes this connection."""
        frozen, near = threading.Event(), self._sockets.enter_context(self._server.accept()[0])
        far = socket.create_connection(("127.0.0.1", int(self._listener.management.split(":")[1])))
        self._sockets.enter_context(far)
        self._sockets.callback(far.shutdown, socket.SHUT_RDWR)

        def pump(source, sink, is_stopped):
            with suppress(OSError):
                while (data := source.recv(65536)) and not is_stopped():
                    sink.sendall(data)

        # Toward the agent it stays open, so that a test can still give the agent a job.
        for ends in ((near, far, frozen.is_set), (far, near, lambda: False)):
            threading.Thread(target=pump, args=ends, daemon=True).start()
        return frozen


@pytest.mark.parametrize("reply_size", [1, 7_000_000])
def test_a_silent_peer_is_left_even_with_a_reply_stuck_in_the_socket(
    listener, start_worker, reply_size, caplog
):
    with ExitStack() as sockets:
        relay = Relay(listener, sockets)
        start_worker(relay, ping_interval=0.05, silence=1)
        frozen = relay.accept()
        peer = listener.greet().until_serving()

        frozen.set()
        peer.send(peer.prompt("a", job_text(question="q" * reply_size)))

        relay.accept()
        assert "answers" in listener.greet().until_serving().ask("next")
    assert "no answer to a ping" in repr([vars(record) for record in caplog.records])


def test_the_name_is_resolved_anew_for_each_connection(listener, start_worker, monkeypatch):
    moved, lookup, current = Listener(), socket.getaddrinfo, [listener]

    def resolve(host, port, *rest):
        assert host == "balancer.test"
        return lookup(*current[0].management.split(":"), *rest)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    start_worker(SimpleNamespace(management="balancer.test:8060"))
    try:
        peer = listener.greet().until_serving()
        current[0] = moved
        peer.socket.close()
        assert "answers" in moved.greet().until_serving().ask("a")
    finally:
        moved.close()
