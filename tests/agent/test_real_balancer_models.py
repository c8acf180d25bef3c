"""Desired states through a real balancer, to the real agent over fake models."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from pydantic import ValidationError

from nimble_worker.core.errors import DownloadError, ModelNotFoundError
from nimble_worker.core.scorer import Progress
from nimble_worker.paddler import InferenceParameters, InferenceParametersV4, InferenceParametersV31
from tests.rigs.fakes import PATIENCE, eventually, job_text

pytestmark = pytest.mark.paddler

DESIRED_STATES = Path(__file__).parents[2] / "agent_config" / "desired_states"
PARAMETERS = {"3.0": InferenceParameters, "3.1": InferenceParametersV31, "4": InferenceParametersV4}


def family(balancer):
    return "4" if balancer.version >= "4" else balancer.version[:3]


def hugging_face(repo_id, filename="config.json"):
    return {"HuggingFace": {"repo_id": repo_id, "filename": filename, "revision": "main"}}


def test_a_download_shows_in_the_status_and_no_slot_is_offered_until_it_ends(balancer, start_worker):
    finish = threading.Event()

    def download(report):
        report(Progress("download", "model.safetensors", 10, 400))
        report(Progress("download", "model.safetensors", 100, 400))
        finish.wait(PATIENCE)

    start_worker(balancer, before_load={"configured": download})

    balancer.agent(
        download_filename="model.safetensors", download_current=100, download_total=400, slots_total=0
    )
    finish.set()
    balancer.agent(download_filename=None, download_total=0, slots_total=2)


def test_a_swap_finishes_running_jobs_on_the_old_model_and_queued_ones_on_the_new(balancer, start_worker):
    worker = start_worker(balancer, prepare=None)
    agent_id = balancer.agent(slots_total=2)["id"]
    with ThreadPoolExecutor() as clients:
        running = clients.submit(balancer.ask, job_text("hold"))
        eventually(lambda: "hold" in worker.pipeline.started)

        balancer.desire(hugging_face("acme/next"))
        balancer.agent(slots_total=0)
        queued = clients.submit(balancer.ask, job_text())
        worker.release.set()

        assert (running.result()["model"], queued.result()["model"]) == ("configured", "acme/next")
    balancer.agent(id=agent_id, model_path="acme/next", slots_total=2, slots_processing=0)
    assert [pipeline.closed for pipeline in worker.pipelines] == [True, False]


def test_the_model_stays_loaded_when_the_balancer_restarts_and_forgets_it(balancer, start_worker):
    balancer.desire({"LocalToAgent": "/models/chosen"}, context_size=10)
    worker = start_worker(balancer)
    first_id = balancer.agent(slots_total=2)["id"]

    balancer.kill()
    balancer.start()

    assert balancer.get("balancer_desired_state")["model"] == "None"
    assert balancer.agent(slots_total=2)["id"] != first_id
    assert balancer.ask(job_text())["model"] == "/models/chosen"
    assert balancer.ask(job_text("x" * 11))["error"]["code"] == "prompt_too_long"
    assert len(worker.pipelines) == 1


def test_a_balancer_of_chat_agents_is_offered_no_slot(start_balancer, start_worker):
    balancer = start_balancer("--buffered-request-timeout", "300")
    balancer.desire(hugging_face("acme/chat", "chat-Q4_K_M.gguf"))
    worker = start_worker(balancer)

    status = balancer.agent(state_application_status="AttemptedAndNotAppliable", slots_total=0)

    assert "second balancer" in json.dumps(status["issues"])
    assert balancer.stream("Tell me a story")[-1]["Error"]["error"]["code"] == 504
    assert worker.pipelines == []


def test_a_load_failure_shows_as_issues_until_a_good_state_follows(balancer, start_worker):
    def missing(report):
        raise ModelNotFoundError("acme/typo is not on Hugging Face")

    balancer.desire(hugging_face("acme/typo"))
    start_worker(balancer, before_load={"acme/typo": missing})

    status = balancer.agent(state_application_status="AttemptedAndNotAppliable", slots_total=0)
    assert status["issues"] == [
        {"HuggingFaceModelDoesNotExist": {"model_path": "acme/typo"}},
        {"SlotCannotStart": {"error": "acme/typo is not on Hugging Face", "slot_index": 0}},
    ]
    balancer.desire(hugging_face("acme/good"))
    balancer.agent(state_application_status="Applied", slots_total=2, issues=[])


def test_a_failed_download_is_retried_unasked(balancer, start_worker):
    def offline(report):
        raise DownloadError("the connection was reset")

    worker = start_worker(balancer, before_load={"configured": offline})

    assert len(balancer.agent(state_application_status="AttemptedAndRetrying")["issues"]) == 2
    worker.before_load.clear()
    balancer.agent(state_application_status="Applied", slots_total=2, issues=[])


def test_context_size_limits_prompts_without_a_reload(balancer, start_worker):
    worker = start_worker(balancer)
    assert "answers" in balancer.ask(job_text("x" * 11))

    balancer.desire("None", context_size=10, temperature=2.0)

    error = eventually(lambda: balancer.ask(job_text("x" * 11)).get("error"))
    assert error["code"] == "prompt_too_long"
    assert "answers" in balancer.ask(job_text("x" * 10))
    assert len(worker.pipelines) == 1


def test_our_parameters_have_the_balancers_defaults_and_accept_what_it_accepts(balancer):
    parameters = PARAMETERS[family(balancer)]
    state = balancer.get("balancer_desired_state")
    defaults = state["inference_parameters"]
    assert parameters().model_dump() == defaults

    edges = [edge + step for edge in (-(2**31), 0, 2**31, 2**32, 2**64) for step in (-1, 0)]
    for field in [*defaults, "unknown_field"]:
        for value in [*edges, 1.0, 0.5, True, None, "1", "Mean", "IQ4_NL"]:
            candidate = defaults | {field: value}
            try:
                ours = bool(parameters.model_validate_json(json.dumps(candidate)))
            except ValidationError:
                ours = False
            assert balancer.put_state(state | {"inference_parameters": candidate}).is_success == ours, (
                field,
                value,
            )


def test_the_balancer_stores_the_ready_desired_states_of_its_release(balancer):
    states = [
        json.loads(path.read_text()) for path in DESIRED_STATES.glob(f"paddler-{family(balancer)}/*.json")
    ]

    assert states
    for state in states:
        balancer.put_state(state).raise_for_status()
        assert balancer.get("balancer_desired_state") == state
