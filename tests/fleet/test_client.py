"""The public clients, against a loopback socket that plays a balancer from a script."""

import asyncio
import json
import logging
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

import nimble_worker
from nimble_worker import AsyncFleetClassifier, Fingerprint, FleetClassifier, NimbleError, SettingsError
from nimble_worker.core import errors
from nimble_worker.core.images import Image, local_images
from nimble_worker.core.job import job_from
from nimble_worker.fleet.failures import Cause, Failure
from nimble_worker.fleet.link import Link
from nimble_worker.fleet.messages import EncodedJob
from nimble_worker.paddler.terms import STARTED, Terms
from tests.rigs.fakes import PATIENCE, eventually
from tests.rigs.real_balancer import free_addresses

QUESTIONS = {"q": {"type": "noul"}}
RESULT = {
    "model": "scripted",
    "answers": {"q": {"type": "noul", "noul": 0.1 + 0.2}},
    "usage": {"input_tokens": 3, "output_tokens": 0},
    "fingerprint": dict.fromkeys(Fingerprint.model_fields, "x"),
}
TEXT = json.dumps(RESULT)
DONE = {"Done": {"usage": {}}}
HANG_UP = object()


def says(document):
    return [{"ContentToken": json.dumps(document, separators=(",", ":"))}, DONE]


class ScriptedBalancer:
    """Each request gets the next reply, and the last one repeats. A tuple is the balancer's own error."""

    def __init__(self, replies):
        self.replies, self.jobs, self.closed_sockets = list(replies), [], 0
        self.server = serve(self._serve, "127.0.0.1", 0, logger=logging.Logger("silent"))
        self.address = f"127.0.0.1:{self.server.socket.getsockname()[1]}"
        threading.Thread(target=self.server.serve_forever).start()

    def _serve(self, socket):
        with suppress(ConnectionClosed):
            socket.send('{"Notification":"TokenGenerationEnabled"}')
            for frame in socket:
                request = json.loads(frame)["Request"]
                self.jobs.append(json.loads(request["request"]["ContinueFromRawPrompt"]["raw_prompt"]))
                for step in self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]:
                    if step is HANG_UP:
                        return
                    socket.send(json.dumps(self._frame(request["id"], step)))
        self.closed_sockets += 1

    def _frame(self, request_id, step):
        if isinstance(step, tuple):
            return {"Error": {"request_id": request_id, "error": {"code": step[0], "description": step[1]}}}
        return {"Response": {"request_id": request_id, "response": {"GeneratedToken": step}}}


@pytest.fixture
def scripted():
    started = []

    def start(*replies):
        started.append(ScriptedBalancer(replies))
        return started[-1]

    yield start
    for balancer in started:
        balancer.server.shutdown()


def classify(balancer, **options):
    with FleetClassifier(balancer.address, **options) as fleet:
        return fleet.classify("private words", QUESTIONS)


@pytest.mark.parametrize(("token", "done"), [("Token", "Done"), ("ContentToken", DONE)])
def test_tokens_of_either_major_release_are_joined_and_no_text_is_logged(scripted, caplog, token, done):
    caplog.set_level(logging.DEBUG)
    balancer = scripted([HANG_UP], [{token: ""}, {token: TEXT[:20]}, {token: TEXT[20:]}, done])

    assert classify(balancer).answers["q"].noul == 0.1 + 0.2
    assert "an attempt failed" in caplog.text
    assert "private" not in caplog.text
    assert "raw_prompt" not in caplog.text
    assert "> TEXT" not in caplog.text


@pytest.mark.parametrize(
    "setback",
    [
        [(502, "Agent controller connection closed")],
        [(503, "Buffered requests overflow")],
        [(503, "balancer is shutting down")],
        [(504, "Waiting for available slot timed out")],
        [{"ContentToken": TEXT[:20]}, (504, "Downstream response timed out")],
        [{"ContentToken": TEXT}, HANG_UP],
        says(errors.UnavailableError("draining").to_document()),
        says(errors.ScoringError("out of memory", retryable=True).to_document()),
        # As the first release's workers say it.
        says(errors.ScoringError("the model gave a NaN or infinite logit for question 1").to_document()),
    ],
)
def test_a_job_is_sent_again_after_a_setback(scripted, setback):
    balancer = scripted(setback, says(RESULT))
    assert classify(balancer).model == "scripted"
    assert len(balancer.jobs) == 2


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ([DONE], "empty"),
        ([{"ContentToken": TEXT[:-1]}, DONE], "cut off"),
        ([{"ContentToken": "Once"}, DONE], "not a nimble-worker's"),
        ([{"ChatTemplateError": "no template"}], "a balancer of its own"),
        ([{"TokenGenerationDisabled": "off"}], "enable_embeddings"),
        (says(RESULT | {"answers": {}}), "does not answer"),
    ],
)
def test_an_unusable_reply_is_never_a_result(scripted, reply, words):
    balancer = scripted(reply)
    with pytest.raises(nimble_worker.UnavailableError, match=words):
        classify(balancer)
    assert len(balancer.jobs) == 3


@pytest.mark.parametrize(
    "raised",
    [
        errors.PromptTooLongError(("state",), "has 9 tokens; the limit is 8"),
        errors.InvalidJobError(("questions", 'a.b["c"]: é', "criteria", 3), "is wrong: twice"),
        errors.InvalidJobError((), "is wrong"),
        errors.ScoringError("a logit is NaN"),
        errors.DeviceError("the GPU is gone"),
    ],
)
def test_a_workers_error_is_raised_as_itself_and_the_job_is_not_sent_again(scripted, raised):
    balancer = scripted(says(raised.to_document()))
    with pytest.raises(NimbleError) as caught:
        classify(balancer)
    assert (type(caught.value), vars(caught.value), str(caught.value)) == (
        type(raised),
        vars(raised),
        str(raised),
    )
    assert len(balancer.jobs) == 1


def test_a_fault_in_an_image_is_named_where_the_caller_put_that_image(scripted):
    balancer = scripted(says(errors.InvalidJobError(("images", 0), "is cut off").to_document()))
    image = Image(b"\x89PNG", ("messages", 2, "content", 1))
    with FleetClassifier(balancer.address) as fleet:
        error = fleet.submit(job_from({"questions": QUESTIONS}, [image])).exception(PATIENCE)
    assert str(error) == "messages[2].content[1]: is cut off"
    assert balancer.jobs[0]["images"] == ["iVBORw=="]


def test_jobs_are_known_apart_by_their_images_and_tasks_and_not_by_their_thresholds():
    def digest(data, **fields):
        return EncodedJob.of(job_from({"questions": QUESTIONS} | fields, local_images(data))).digest

    assert digest(b"one") == digest(b"one", threshold=0.8) != digest(b"two")
    assert digest(b"one", model="routing") != digest(b"one", model="mood")


def test_a_job_that_paddler_would_hang_up_on_is_refused_first():
    job = job_from({"state": "😀" * (2**23 - 200), "questions": QUESTIONS}, local_images(bytes(2**24)))
    with pytest.raises(errors.InvalidJobError, match="bytes long, not counting images"):
        EncodedJob.of(job)
    images = local_images([bytes(2**24), bytes(2**23)])
    largest = job_from({"state": '"' * (2**22 - 200), "questions": QUESTIONS}, images)
    assert 47 * 2**20 < len(EncodedJob.of(largest).frame("id", Terms(alone=True))) < 50 * 2**20


def test_a_job_arrives_as_it_was_given(scripted):
    state = {"text": '😀 \\" \n\x00\u2028', "numbers": [1e-7, 1e22, 1.0, -0.0, 5e-324, 10**30, True, None]}
    with FleetClassifier((balancer := scripted(says(RESULT))).address) as fleet:
        fleet.classify(state, QUESTIONS)
    assert repr(balancer.jobs[0]["state"]) == repr(state)


def test_a_worker_that_ignores_the_pin_does_not_get_its_answer_through(scripted):
    with pytest.raises(nimble_worker.FingerprintMismatchError, match="0123456789abcdef"):
        classify(scripted(says(RESULT)), fingerprint="0123456789abcdef")


def test_a_balancer_that_reports_its_workers_lost_as_it_goes_down_quarantines_nothing(scripted):
    going_down = [(502, "Agent controller connection closed"), HANG_UP]
    assert classify(scripted(going_down, going_down, says(RESULT))).model == "scripted"


def test_a_job_that_meets_two_unrelated_deaths_is_answered(scripted):
    died = [(502, "Agent controller connection closed")]
    assert classify(scripted(died, died, says(RESULT))).model == "scripted"


@pytest.mark.parametrize("hang", [errors.OverdueError("too long"), errors.SharedHangError("it hung")])
def test_a_job_that_hung_a_worker_is_sent_once_more_to_run_alone(scripted, hang):
    overdue = says(errors.OverdueError("too long").to_document())
    balancer = scripted(says(hang.to_document()), [{"ContentToken": STARTED}, *overdue])
    with pytest.raises(nimble_worker.QuarantinedError):
        classify(balancer)
    assert [job["sending"] for job in balancer.jobs] == [{}, {"alone": True}]


def test_a_job_that_loses_a_worker_keeps_only_one_of_its_queued_copies(scripted, monkeypatch):
    open_sendings, lose = [], threading.Event()

    async def send(link, job, on_keep_alive, terms):
        open_sendings.append(sending := asyncio.current_task())
        sending.add_done_callback(open_sendings.remove)
        while terms.alone or not lose.is_set():
            await asyncio.sleep(0.01)
        return Failure(Cause.WORKER_LOST, errors.UnavailableError("lost"))

    monkeypatch.setattr(Link, "send", send)
    monkeypatch.setattr("nimble_worker.fleet.hedging.SILENCE_SECONDS", 0.01)
    with FleetClassifier(scripted([]).address) as fleet:
        future = fleet.submit({"state": "poison", "questions": QUESTIONS})
        try:
            eventually(lambda: len(open_sendings) == 4)
            newest = open_sendings[-1]
            lose.set()
            eventually(lambda: open_sendings == [newest])
        finally:
            future.cancel()


def test_the_deadline_withdraws_the_job_and_names_the_last_failure(scripted):
    balancer = scripted([(503, "Buffered requests overflow")], [])
    with pytest.raises(nimble_worker.DeadlineError, match=r"1 seconds.*queue is full"):
        classify(balancer, deadline_seconds=1)
    eventually(lambda: balancer.closed_sockets)


def test_a_dead_balancer_is_passed_over_and_alone_is_named(scripted):
    (dead,) = free_addresses(1)
    with FleetClassifier([dead, scripted(says(RESULT)).address], outage_seconds=0) as fleet:
        assert fleet.classify("hello", QUESTIONS).model == "scripted"
    with FleetClassifier(dead, outage_seconds=0.1) as fleet:
        error = fleet.submit({"state": "hello", "questions": QUESTIONS}).exception(PATIENCE)
    assert isinstance(error, nimble_worker.UnavailableError)
    assert f"{dead}: Connection refused" in str(error)


def test_closing_finishes_submitted_jobs_and_refuses_later_ones(scripted):
    balancer = scripted(says(RESULT))
    with FleetClassifier(balancer.address, max_in_flight=1) as fleet:
        tickets = [fleet.submit({"state": f"job {n}", "questions": QUESTIONS}) for n in range(20)]
        bad = fleet.submit({"state": " ", "questions": QUESTIONS})

    assert [ticket.result(0).model for ticket in tickets] == ["scripted"] * 20
    assert [job["state"] for job in balancer.jobs] == [f"job {n}" for n in range(20)]
    assert bad.exception(0).field == "state"
    with pytest.raises(nimble_worker.UnavailableError, match="closed"):
        fleet.classify("late", QUESTIONS)


def test_the_async_client_takes_a_named_set_and_keeps_to_one_loop(scripted):
    balancer = scripted(says(errors.ScoringError("scripted").to_document()))
    fleet = AsyncFleetClassifier(balancer.address)

    async def ask():
        async with fleet:
            await fleet.classify("hello", "sentiment", logits=True)

    with pytest.raises(nimble_worker.ScoringError):
        asyncio.run(ask())
    assert balancer.jobs[0]["logits"] is True
    assert "sentiment" in balancer.jobs[0]["questions"]
    with pytest.raises(SettingsError, match="event loop"):
        asyncio.run(ask())


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"balancers": "http://127.0.0.1:8061"}, "HOST:PORT"),
        ({"balancers": []}, "at least one"),
        ({"balancers": None}, "HOST:PORT"),
        ({"fingerprint": "latest"}, "fingerprint"),
        ({"deadline_seconds": float("nan")}, "deadline_seconds"),
        ({"outage_seconds": -1}, "outage_seconds"),
        ({"max_in_flight": 0}, "max_in_flight"),
    ],
)
def test_a_bad_argument_is_named(arguments, named):
    with pytest.raises(SettingsError, match=named):
        FleetClassifier(**{"balancers": "127.0.0.1:8061"} | arguments)


def test_the_clients_import_no_model_runtime():
    script = "import sys; from nimble_worker import FleetClassifier; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()
    assert "websockets" in modules
    assert not {"onnxruntime", "onnx", "numpy", "tokenizers"} & set(modules)
