"""Jobs through a real balancer, to the real agent over a fake pipeline."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rigs.fakes import PATIENCE, eventually, job_text
from tests.rigs.real_balancer import document_in

pytestmark = pytest.mark.paddler


@pytest.fixture
def clients():
    with ThreadPoolExecutor(16) as pool:
        yield pool


def send(socket, request_id, raw_prompt):
    request = {"ContinueFromRawPrompt": {"max_tokens": 1, "raw_prompt": raw_prompt}}
    socket.send(json.dumps({"Request": {"id": request_id, "request": request}}))


def receive_document(socket):
    messages = []
    while not messages or "Done" not in messages[-1]["Response"]["response"]["GeneratedToken"]:
        message = json.loads(socket.recv(PATIENCE))
        messages += [] if "Notification" in message else [message]
    return document_in(messages)


def test_the_agent_registers_and_answers_a_job(balancer, start_worker):
    # No heartbeat, which would in the end repair a status that the balancer applied in part.
    start_worker(balancer, slots=3, heartbeat=600)
    balancer.agent(
        name="tester",
        slots_total=3,
        desired_slots_total=3,
        model_path="configured",
        state_application_status="Applied",
        issues=[],
    )

    stream = balancer.stream(job_text("seven\u2028.", question="größe"))

    assert document_in(stream)["answers"] == {"größe": {"type": "noul", "noul": 0.75}}
    if balancer.version >= "4":
        assert stream[-1]["Response"]["response"]["GeneratedToken"]["Done"]["usage"]["prompt_tokens"] == 7
    balancer.agent(slots_processing=0)


def test_bad_jobs_get_error_documents_and_harm_no_other_job(balancer, start_worker, clients):
    worker = start_worker(balancer)
    held = clients.submit(balancer.ask, job_text("hold"))
    eventually(lambda: worker.pipelines and "hold" in worker.pipeline.started)
    agent_id = balancer.agent()["id"]

    errors = [balancer.ask(text)["error"] for text in ("Tell me a story", job_text(" "), job_text("crash"))]
    worker.release.set()

    assert [(error["code"], error["retryable"]) for error in errors] == [
        ("invalid_json", False),
        ("invalid_job", False),
        ("scoring_failed", False),
    ]
    assert errors[1]["field"] == "state"
    assert "answers" in held.result()
    balancer.agent(id=agent_id, slots_processing=0)


def test_more_jobs_than_slots_queue_and_each_gets_its_own_answer(balancer, start_worker, clients):
    # With no heartbeat to help, only the reports that follow each job can move the queue.
    worker = start_worker(balancer, heartbeat=600)
    balancer.agent(slots_total=2)

    replies = [clients.submit(balancer.ask, job_text("hold", question=f"q{n}")) for n in range(16)]
    eventually(lambda: balancer.get("buffered_requests")["buffered_requests_current"] == 14)
    worker.release.set()

    assert [list(reply.result()["answers"]) for reply in replies] == [[f"q{n}"] for n in range(16)]
    balancer.agent(slots_processing=0)


def test_a_job_outlives_the_item_timeout(start_balancer, start_worker, clients):
    balancer = start_balancer("--inference-item-timeout", "2500")
    worker = start_worker(balancer, heartbeat=1.0)

    reply = clients.submit(balancer.ask, job_text("hold"))
    eventually(lambda: worker.pipelines and "hold" in worker.pipeline.started)
    time.sleep(4)
    worker.release.set()

    assert "answers" in reply.result()


def test_the_item_timeout_ends_a_job_that_is_not_kept_alive(start_balancer, start_worker):
    balancer = start_balancer("--inference-item-timeout", "300")
    start_worker(balancer, heartbeat=600)

    assert balancer.stream(job_text("hold"))[-1]["Error"]["error"]["code"] == 504
    balancer.agent(slots_processing=0)


def test_a_job_past_the_workers_deadline_gets_a_retryable_error(balancer, start_worker):
    start_worker(balancer, job_deadline=0.5)

    error = balancer.ask(job_text("hold"))["error"]

    assert (error["code"], error["retryable"]) == ("deadline_exceeded", True)
    balancer.agent(slots_processing=0)


def test_a_client_that_leaves_frees_its_slots_and_its_queued_job_never_runs(balancer, start_worker):
    worker = start_worker(balancer, slots=3)
    balancer.agent(slots_total=3)
    with balancer.client_socket() as socket:
        for number, state in enumerate(["hold 1", "hold 2"]):
            send(socket, f"running-{number}", job_text(state))
        eventually(lambda: {"hold 1", "hold 2"} <= set(worker.pipeline.started))
        send(socket, "queued", job_text("queued"))
        eventually(lambda: "queued" in worker.pipeline.submitted)
        balancer.agent(slots_processing=3)

    balancer.agent(slots_processing=0)
    eventually(worker.pipeline.tickets[-1].cancelled)
    worker.release.set()

    assert "answers" in balancer.ask(job_text())
    assert "queued" not in worker.pipeline.started


def test_jobs_and_results_above_a_mebibyte_cross_intact(balancer, start_worker):
    start_worker(balancer)
    question = "é" * 500_000

    # This client, like Paddler's own, accepts no message above 1 MiB.
    with balancer.client_socket() as socket:
        send(socket, "large", job_text(question=question))
        assert list(receive_document(socket)["answers"]) == [question]


def test_a_job_in_a_chat_message_is_scored(balancer, start_worker):
    start_worker(balancer)
    messages = [{"role": "system", "content": "Classify."}, {"role": "user", "content": job_text()}]

    reply = balancer.http.post(
        f"http://{balancer.openai}/v1/chat/completions", json={"model": "any", "messages": messages}
    )

    assert json.loads(reply.json()["choices"][0]["message"]["content"])["answers"]["q"]["noul"] == 0.75


def test_metadata_and_template_requests_are_answered(balancer, start_worker):
    worker = start_worker(balancer)
    agent_id = balancer.agent(slots_total=2)["id"]

    metadata = balancer.get_from_agent(agent_id, "model_metadata")["metadata"]

    assert metadata["fingerprint.id"] == worker.pipeline.fingerprint.id
    assert balancer.get_from_agent(agent_id, "chat_template_override") is None


def test_an_embedding_request_is_refused_and_frees_its_slot(balancer, start_worker):
    balancer.desire("None", enable_embeddings=True)
    start_worker(balancer)
    balancer.agent(slots_total=2)
    batch = {"input_batch": [{"id": "a", "content": "hello"}], "normalization_method": "L2"}

    stream = balancer.post("generate_embedding_batch", batch)

    assert "produces no embeddings" in stream[0]["Response"]["response"]["Embedding"]["Error"]
    balancer.agent(slots_processing=0)


def test_stopping_withdraws_the_slots_answers_open_jobs_and_deregisters(balancer, start_worker, clients):
    worker = start_worker(balancer)
    reply = clients.submit(balancer.ask, job_text("hold"))
    eventually(lambda: worker.pipelines and "hold" in worker.pipeline.started)

    worker.stop()
    balancer.agent(slots_total=0, slots_processing=1)
    worker.release.set()

    assert "answers" in reply.result()
    assert worker.ended.result(PATIENCE) is True
    assert worker.pipeline.closed
    eventually(lambda: balancer.get("agents") == {"agents": []})


def test_stopping_twice_fails_open_jobs_with_a_retryable_error(balancer, start_worker, clients):
    worker = start_worker(balancer)
    reply = clients.submit(balancer.ask, job_text("hold"))
    eventually(lambda: worker.pipelines and "hold" in worker.pipeline.started)

    worker.stop()
    worker.stop()

    error = reply.result()["error"]
    assert (error["code"], error["retryable"]) == ("unavailable", True)
