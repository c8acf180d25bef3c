"""Requests, slots and leaving, frame by frame, in every release's dialect."""

import json

import pytest

from nimble_worker.paddler.dialect import ProtocolError
from tests.rigs.agent_state import FINGERPRINT, Rig
from tests.rigs.stand_in import RELEASES

pytestmark = pytest.mark.parametrize("release", RELEASES)


def test_a_job_holds_a_slot_until_its_reply(release):
    rig = Rig.serving(release)
    job = rig.dispatch("a")
    rig.wait(2)
    assert rig.status["slots_processing"] == 1

    rig.finish(job, '{"answers":{"q":1}}')

    assert rig.balancer.replies == {"a": {"answers": {"q": 1}}}
    assert rig.status["slots_processing"] == 0


def test_a_freed_slot_wakes_the_queue_at_once_and_shows_no_download(release):
    rig = Rig.serving(release)
    for request_id in "abc":
        job = rig.dispatch(request_id)
        wakings = rig.balancer.queue_wakings
        rig.finish(job)
        assert rig.balancer.queue_wakings > wakings
        assert (rig.status["download_total"], rig.status["download_filename"]) == (0, None)


def test_an_open_job_gets_an_empty_token_each_second_until_its_deadline(release):
    rig = Rig.serving(release, job_deadline=10.5)
    job = rig.dispatch("a")

    rig.wait(10.4)
    assert rig.balancer.open["a"] == [""] * 10
    rig.wait(0.2)
    rig.finish(job)

    assert rig.balancer.replies["a"]["error"] == {
        "code": "deadline_exceeded",
        "message": "the job was not answered within 10.5 seconds",
        "retryable": True,
    }
    assert (rig.working, rig.status["slots_processing"]) == ([], 0)


def test_a_cancelled_jobs_late_result_does_not_answer_a_new_job_with_its_id(release):
    rig = Rig.serving(release)
    cancelled = rig.dispatch("a")
    rig.cancel("a")
    assert "error" in rig.balancer.replies["a"]
    assert (rig.working, rig.status["slots_processing"]) == ([], 0)

    current = rig.dispatch("a")
    rig.finish(cancelled, '"stale"')
    rig.finish(current, '"fresh"')

    assert rig.balancer.replies["a"] == "fresh"


def test_requests_that_are_not_jobs_get_one_terminal_frame_and_leak_no_slot(release):
    rig = Rig.serving(release)
    requests = {
        "embedding": {"GenerateEmbeddingBatch": {"input_batch": [], "normalization_method": "L2"}},
        "metadata": "GetModelMetadata",
        "template": "GetChatTemplateOverride",
        "malformed": {"ContinueFromRawPrompt": {"raw_prompt": 7}},
        "unknown": {"Transcribe": {}},
    }

    for request_id, request in requests.items():
        rig.deliver(rig.balancer.request(request_id, request))

    replies = rig.balancer.replies
    assert list(replies["embedding"]["Embedding"]) == ["Error"]
    metadata = {"agent": "nimble-worker", "general.name": "configured", "canary.answer": "digest"}
    metadata |= {f"fingerprint.{key}": value for key, value in FINGERPRINT.model_dump().items()}
    assert replies["metadata"]["ModelMetadata"]["metadata"].items() >= metadata.items()
    assert replies["template"] == {"ChatTemplateOverride": None}
    assert "raw_prompt" in replies["malformed"]["error"]["message"]
    assert replies["unknown"]["error"]["code"] == "invalid_job"
    assert rig.status["slots_processing"] == 0


def test_a_long_reply_is_split_into_frames_below_a_mebibyte(release):
    rig = Rig.serving(release)
    text = "\\" * 2**20

    rig.finish(rig.dispatch("a"), json.dumps(text))

    assert rig.balancer.replies["a"] == text
    assert max(map(len, rig.sent)) < 2**20


def test_an_unconfirmed_registration_is_an_error(release):
    rig = Rig(release, handshake=10)
    rig.wait(9)
    with pytest.raises(ProtocolError, match="SetState"):
        rig.wait(2)


def test_a_drain_serves_late_arrivals_and_leaves_after_a_quiet_second(release):
    rig = Rig.serving(release)
    rig.agent.drain(give_up_at=25)
    rig.flush()
    assert rig.status["slots_total"] == 0

    rig.wait(0.9)
    late = rig.dispatch("late")
    rig.wait(5)
    rig.finish(late)
    rig.wait(0.9)
    assert not rig.balancer.deregistered
    rig.wait(0.2)

    assert rig.balancer.deregistered
    assert rig.balancer.replies == {"late": {"answers": {}}}


def test_a_drain_fails_the_jobs_that_outlast_its_grace(release):
    rig = Rig.serving(release)
    rig.dispatch("slow")
    rig.agent.drain(give_up_at=25)

    rig.wait(26.1)

    assert rig.balancer.replies["slow"]["error"]["code"] == "unavailable"
    assert rig.balancer.deregistered


def test_a_second_drain_fails_the_jobs_and_does_not_wait_out_the_quiet_second(release):
    rig = Rig.serving(release)
    rig.dispatch("slow")
    rig.agent.drain(give_up_at=25)
    rig.wait(3)

    rig.agent.drain(give_up_at=rig.now, quiet=0.25)
    rig.wait(0.3)

    assert rig.balancer.replies["slow"]["error"]["code"] == "unavailable"
    assert rig.balancer.deregistered


def test_a_fault_withdraws_the_slots_and_fails_open_and_late_jobs(release):
    rig = Rig.serving(release)
    rig.dispatch("open")

    rig.models.broke_down("the canary failed", rig.now)
    rig.flush()
    rig.deliver(rig.balancer.prompt("late", "a job"))

    for request_id in ("open", "late"):
        error = rig.balancer.replies[request_id]["error"]
        assert (error["code"], error["retryable"]) == ("unavailable", True)
        assert "the canary failed" in error["message"]
    assert (rig.status["slots_total"], rig.status["slots_processing"], rig.working) == (0, 0, [])
    assert rig.status["issues"] == [{"SlotCannotStart": {"error": "the canary failed", "slot_index": 0}}]


def test_an_agent_without_a_model_still_says_what_it_is(release):
    rig = Rig(release)
    rig.deliver(rig.balancer.request("m", "GetModelMetadata"))
    said = {"agent": "nimble-worker", "configured": "configured"}
    assert rig.balancer.replies["m"] == {"ModelMetadata": {"metadata": said}}
