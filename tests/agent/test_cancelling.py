"""Cancelling queued, running, finished and unknown jobs, twice each."""

import json
from contextlib import ExitStack

import pytest

from tests.agent.test_real_balancer_jobs import receive_document, send
from tests.rigs.fakes import eventually, job_text
from tests.rigs.stand_in import RELEASES

HELD = ("hold 1", "hold 2")


@pytest.fixture
def client_sockets(balancer):
    with ExitStack() as opened:
        yield lambda: opened.enter_context(balancer.client_socket())


def fill(worker, dispatch):
    """Both lanes run a job, and a third waits for them."""
    for state in HELD:
        dispatch(state)
    eventually(lambda: set(HELD) <= set(worker.pipeline.started))
    dispatch("queued")
    eventually(lambda: "queued" in worker.pipeline.submitted)


@pytest.mark.parametrize("release", RELEASES)
def test_the_slot_count_stays_right_in_every_dialect(listener, start_worker, release):
    # With no heartbeat, which would in the end repair a wrong count on 3.0.0.
    worker = start_worker(listener, slots=3, heartbeat=600)
    peer = listener.greet(release).until_serving()
    peer.ask("finished")
    peer.metadata()
    fill(worker, lambda state: peer.send(peer.prompt(state, job_text(state))))

    for request_id, still_open in (("queued", 2), ("hold 1", 1), ("finished", 1), ("unknown", 1)):
        for _ in range(2):
            peer.send(peer.stop(request_id))
            # The second answer follows whatever the cancellation made the agent send.
            peer.metadata()
            peer.metadata()
            assert (peer.status["slots_processing"], len(peer.open)) == (still_open, still_open)

    worker.release.set()
    assert "answers" in peer.reply("hold 2")
    peer.until_status(slots_processing=0, slots_total=3)
    assert "queued" not in worker.pipeline.started
    assert worker.observer.outcomes == ["ok", "cancelled", "cancelled", "ok"]


@pytest.mark.paddler
def test_the_slot_count_stays_right_at_a_real_balancer(balancer, start_worker, client_sockets):
    """Before 4.1 a client can cancel only by leaving, so each job has a socket of its own."""
    worker = start_worker(balancer, slots=3)
    balancer.agent(slots_total=3)
    sockets = {state: client_sockets() for state in ("finished", "unknown", "queued", *HELD)}
    send(sockets["finished"], "finished", job_text())
    receive_document(sockets["finished"])
    fill(worker, lambda state: send(sockets[state], state, job_text(state)))

    for request_id, still_open in (("queued", 2), ("hold 1", 1), ("finished", 1), ("unknown", 1)):
        for _ in range(2 if balancer.version >= "4.1" else 0):
            sockets[request_id].send(json.dumps({"Notification": {"StopRespondingTo": request_id}}))
        sockets[request_id].close()
        balancer.agent(slots_processing=still_open)
        eventually(lambda: worker.agent.health().slots_busy == still_open)  # noqa: B023

    worker.release.set()
    assert "answers" in receive_document(sockets["hold 2"])
    balancer.agent(slots_processing=0, slots_total=3)
    assert "queued" not in worker.pipeline.started
    assert worker.observer.outcomes == ["ok", "cancelled", "cancelled", "ok"]


@pytest.mark.paddler
def test_the_slot_count_stays_right_when_the_same_ids_are_cancelled_again(balancer, start_worker):
    worker = start_worker(balancer, slots=3)
    balancer.agent(slots_total=3)

    for cancelled in (3, 6):
        with balancer.client_socket() as socket:
            for request_id in "abc":
                send(socket, request_id, job_text("hold"))
            eventually(lambda: worker.agent.health().slots_busy == 3)
        balancer.agent(slots_processing=0)
        eventually(lambda: worker.observer.outcomes == ["cancelled"] * cancelled)  # noqa: B023

    worker.release.set()
    assert "answers" in balancer.ask(job_text())
    balancer.agent(slots_processing=0, slots_total=3)
