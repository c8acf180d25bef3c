"""The running agent, on a loopback websocket whose other end is the stand-in."""

import json
import logging
import threading
from functools import partial

import pytest
from websockets.exceptions import ConnectionClosed

from nimble_worker.batch import queue_watch
from nimble_worker.core.errors import ScoringError
from nimble_worker.core.scorer import Progress
from nimble_worker.paddler.terms import STARTED, WAITING, Terms
from nimble_worker.worker.canary import CANARY
from tests.rigs.fakes import PATIENCE, FakePipeline, eventually, job_text
from tests.rigs.stand_in import RELEASES, StandIn


def conversation(*messages):
    history = [{"role": role, "content": content} for role, content in messages]
    return {"ContinueFromConversationHistory": {"conversation_history": history}}


@pytest.mark.parametrize("release", RELEASES)
def test_jobs_are_answered_around_bad_ones_and_frames_that_make_no_sense(listener, start_worker, release):
    start_worker(listener)
    peer = listener.greet(release).until_serving()

    for noise in ("{not json", b"\xff", '{"Notification":"FromTheFuture"}', peer.stop("unknown")):
        peer.send(noise)
    peer.send(peer.prompt("bad", '{"state": '))
    peer.send(peer.prompt("good", job_text()))

    assert peer.reply("bad")["error"]["code"] == "invalid_json"
    assert peer.reply("good")["answers"]["q"]["noul"] == 0.75
    peer.until(lambda: peer.status["slots_processing"] == 0)


def test_a_bulk_runs_queue_probe_is_neither_logged_nor_counted_but_an_invalid_job_is(
    listener, start_worker, caplog
):
    caplog.set_level(logging.INFO, "nimble_worker")
    worker, peer = start_worker(listener), listener.greet().until_serving()

    peer.send(peer.request("probe", json.loads(queue_watch._PROBE.request)))
    peer.send(peer.prompt("blank", job_text("")))

    assert [peer.reply(name)["error"]["code"] for name in ("probe", "blank")] == ["invalid_job"] * 2
    assert worker.observer.outcomes == ["invalid_job"]
    assert caplog.messages.count("job ended") == 1


def test_a_conversation_is_scored_by_its_last_user_message(listener, start_worker):
    start_worker(listener)
    peer = listener.greet().until_serving()
    text = job_text(question="last")
    parts = [{"type": "text", "text": text[:9]}, {"type": "text", "text": text[9:]}]
    image = {"type": "image_url", "image_url": {"url": "data:,"}}

    peer.send(peer.request("parts", conversation(("user", job_text()), ("user", parts), ("assistant", ""))))
    peer.send(peer.request("image", conversation(("user", [*parts, image]))))
    peer.send(peer.request("nobody", conversation(("system", text))))

    assert list(peer.reply("parts")["answers"]) == ["last"]
    assert "image" in peer.reply("image")["error"]["message"]
    assert peer.reply("nobody")["error"]["field"] == "conversation_history"


def test_slots_default_to_one_more_than_the_lanes(listener, start_worker):
    start_worker(listener, slots=None)
    status = listener.greet().until_serving().status
    assert (status["slots_total"], status["desired_slots_total"]) == (3, 3)


def test_a_model_that_packs_its_jobs_offers_17_slots(listener, start_worker, monkeypatch):
    monkeypatch.setattr(FakePipeline, "jobs_per_run", 128)
    monkeypatch.setattr(FakePipeline, "questions", CANARY.questions)
    start_worker(listener, slots=None)
    assert listener.greet().until_serving().status["slots_total"] == 17


def test_a_model_that_fails_its_canary_is_closed_and_offers_no_slot(listener, start_worker, monkeypatch):
    def not_a_number(*_):
        raise ScoringError("a logit is NaN")

    monkeypatch.setattr(FakePipeline, "_score", not_a_number)
    worker = start_worker(listener)
    peer = listener.greet()

    issues = peer.until(lambda: peer.status["issues"])
    peer.send(peer.prompt("stray", job_text()))

    assert "the canary failed: a logit is NaN" in issues[1]["SlotCannotStart"]["error"]
    assert (peer.status["slots_total"], worker.pipeline.closed) == (0, True)
    assert peer.reply("stray")["error"]["code"] == "unavailable"


def test_a_download_that_is_no_longer_wanted_is_abandoned(listener, start_worker):
    def endless(report):
        eventually(lambda: report(Progress("download", "huge", 1, 2)))

    worker = start_worker(listener, before_load={"/huge": endless})
    peer = listener.greet(model={"LocalToAgent": "/huge"})
    peer.until(lambda: peer.status["download_filename"] == "huge")

    peer.send(peer.set_state({"LocalToAgent": "/small"}))

    assert peer.until_serving().status["issues"] == []
    assert [pipeline.name for pipeline in worker.pipelines] == ["/small"]


def test_stopping_does_not_wait_for_a_load_that_is_stuck(listener, start_worker):
    loading, unstuck = threading.Event(), threading.Event()

    def stuck(report):
        loading.set()
        unstuck.wait(2 * PATIENCE)

    worker = start_worker(listener, before_load={"configured": stuck})
    peer = listener.greet()
    assert loading.wait(PATIENCE)

    worker.stop()

    peer.until(lambda: peer.deregistered)
    assert worker.ended.result(PATIENCE) is False
    unstuck.set()


def test_a_lost_connection_drops_its_queued_jobs_and_the_next_has_a_new_id(listener, start_worker):
    worker = start_worker(listener)
    first = listener.greet("3.0.0").until_serving()
    for state in ("hold 1", "hold 2"):
        first.send(first.prompt(state, job_text(state)))
    eventually(lambda: {"hold 1", "hold 2"} <= set(worker.pipeline.started))
    first.send(first.prompt("queued", job_text("queued")))
    eventually(lambda: "queued" in worker.pipeline.submitted)

    first.socket.close()
    second = listener.greet("4.0.0").until_serving()
    worker.release.set()
    second.send(second.prompt("next", job_text()))

    assert "answers" in second.reply("next")
    assert "queued" not in worker.pipeline.started
    assert second.socket.request.path != first.socket.request.path
    assert len(worker.pipelines) == 1


@pytest.mark.parametrize("greeting", [None, "hello", StandIn("5.0.0").version()])
def test_a_peer_that_is_not_a_known_balancer_is_left_and_dialled_again(listener, start_worker, greeting):
    start_worker(listener, handshake=1)
    stranger = listener.next_socket()
    if greeting:
        stranger.send(greeting)

    with pytest.raises(ConnectionClosed):
        stranger.recv(PATIENCE)
    assert listener.greet().until_serving().status["model_path"] == "configured"


def test_a_worker_that_meets_paddler_5_says_so_until_it_has_joined_another(listener, start_worker):
    agent = start_worker(listener, handshake=PATIENCE).agent
    listener.next_socket().send(StandIn("5.0.0").version())

    eventually(lambda: "the balancer is Paddler '5.0.0'; this agent speaks 3.0.0" in agent.health().obstacle)
    listener.greet().until_serving()
    assert agent.health().connection_failure is None


def test_a_job_that_asks_to_run_alone_waits_for_others_and_they_for_it(listener, start_worker):
    worker = start_worker(listener, slots=3)
    peer = listener.greet().until_serving()

    def send(state, terms):
        peer.send(peer.prompt(state, terms.opening + job_text(state)[1:]))

    send("hold", Terms())
    eventually(lambda: "hold" in worker.pipeline.started)
    send("suspect", Terms(alone=True))
    send("later", Terms())
    peer.until(lambda: WAITING in peer.open["suspect"] and WAITING in peer.open["later"])
    assert worker.pipeline.submitted[-1] == "hold"
    assert STARTED not in peer.open["suspect"]

    worker.release.set()
    assert "answers" in peer.reply("later")
    assert list(peer.replies) == ["hold", "suspect", "later"]


def test_a_prompt_past_the_size_limit_is_refused_before_it_is_parsed(listener, start_worker, monkeypatch):
    monkeypatch.setattr("nimble_worker.agent.connection.chat_job_in", None)
    start_worker(listener)
    error = listener.greet().until_serving().ask("large", "x" * 2**23)["error"]
    assert (error["code"], "the limit is 8388608" in error["message"]) == ("invalid_job", True)


def test_a_frame_far_past_the_limit_is_refused_unread_unless_images_fill_it(listener, start_worker):
    worker, peer = start_worker(listener), listener.greet().until_serving()
    compact = partial(json.dumps, separators=(",", ":"), ensure_ascii=False)
    with_image = json.dumps(json.loads(job_text()) | {"images": ["AAAA" * 3 * 2**20]})

    unfinished = compact(json.loads(peer.prompt("text", "😀" * 3 * 2**20)))[:-9]
    peer.send(unfinished)
    peer.send(compact(json.loads(peer.prompt("image", with_image))))

    assert "limit of 8388608 bytes" in peer.reply("text")["error"]["message"]
    assert "answers" in peer.reply("image")
    assert worker.observer.outcomes == ["invalid_job", "ok"]


def test_neither_users_text_nor_their_request_ids_are_logged(listener, start_worker, caplog):
    caplog.set_level(logging.DEBUG, "nimble_worker")
    start_worker(listener)
    peer = listener.greet().until_serving()
    texts = [job_text("secret"), job_text("crash secret"), "secret", json.dumps({"state": "secret"})]

    for number, text in enumerate(texts):
        peer.send(peer.prompt(f"secret\n{number}", text))
    peer.until(lambda: len(peer.replies) == len(texts))

    assert caplog.messages.count("job ended") == len(texts)
    assert "secret" not in repr([vars(record) for record in caplog.records])
    assert "secret" not in json.dumps(peer.replies["secret\n1"])
