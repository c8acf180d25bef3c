import asyncio
import json

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from nimble_worker import Classifier
from nimble_worker.agent.health import AgentHealth
from nimble_worker.agent.monitoring.busy_time import BusyTime
from nimble_worker.agent.monitoring.monitor import Monitor
from nimble_worker.core.errors import SettingsError
from nimble_worker.core.job import Option, Question, job_from, questions_from
from nimble_worker.core.question_sets import questions_document
from nimble_worker.core.result import ChoiceAnswer, Fingerprint, NoulAnswer, Result, Usage
from nimble_worker.core.scorer import ModelInfo
from nimble_worker.core.settings import Settings
from nimble_worker.store.resolve import open_layout
from nimble_worker.worker.ticket import Ticket

FINGERPRINT = Fingerprint(**dict.fromkeys(Fingerprint.model_fields, "x"))
READY = AgentHealth(
    connected=True, slots_offered=2, slots_busy=1, model='a "model"\n', tasks=[ModelInfo("m", FINGERPRINT)]
)
ROUTING = {"team": {"type": "choice", "criteria": ["billing", "sales"]}, "urgent": {"type": "noul"}}


def monitor_with(**settings):
    return Monitor(Settings(metrics_addr="127.0.0.1:0", **settings))


def get(monitor, health, *routes):
    async def ask():
        async with monitor.serving(lambda: health), httpx.AsyncClient(trust_env=False) as client:
            return [await client.get(monitor.url + route) for route in routes]

    return asyncio.run(ask())


def scrape(monitor, health=READY):
    (reply,) = get(monitor, health, "/metrics")
    samples = (sample for family in text_string_to_metric_families(reply.text) for sample in family.samples)
    return {(sample.name, *dict(sorted(sample.labels.items())).values()): sample.value for sample in samples}


def started_at(moment):
    ticket = Ticket()
    ticket.run_started_at = moment
    return ticket


def answer(monitor, questions, answers, task="m"):
    ticket = started_at(1.0)
    monitor.observer.job_submitted(
        job_from({"model": task, "state": "secret", "questions": questions}), ticket, 1
    )
    ticket.set_result(
        Result(model=task, answers=answers, usage=Usage(input_tokens=1), fingerprint=FINGERPRINT)
    )


@pytest.mark.parametrize(
    ("health", "alive", "ready", "reason"),
    [
        (READY, 200, 200, None),
        (AgentHealth(), 200, 503, "not connected to the balancer"),
        (AgentHealth(connection_failure="it is 5"), 200, 503, "not connected to the balancer: it is 5"),
        (AgentHealth(connected=True), 200, 503, "no model is loaded"),
        (AgentHealth(connected=True, model="m"), 200, 503, "offering no slots"),
        (AgentHealth(fault="a run hung", connected=True, slots_offered=2), 503, 503, "a run hung"),
    ],
)
def test_only_a_fault_fails_health_and_only_slots_pass_readiness(health, alive, ready, reason):
    replies = get(monitor_with(), health, "/health", "/ready")
    assert [reply.status_code for reply in replies] == [alive, ready]
    assert replies[1].json().get("reason") == reason


def test_the_health_and_events_are_exposed():
    monitor = monitor_with()
    for event in ("reconnected", "reconnected", "canary_failed"):
        monitor.observer.happened(event)
    for outcome in ("ok", "invalid_job", "something new"):
        monitor.observer.job_ended(outcome, 0.25)
    expected = {
        ("nimble_reconnects_total",): 2,
        ("nimble_canary_runs_total", "failed"): 1,
        ("nimble_canary_runs_total", "ok"): 0,
        ("nimble_jobs_total", "invalid_job"): 1,
        ("nimble_jobs_total", "internal_error"): 1,
        ("nimble_job_duration_seconds_sum",): 0.25,
        ("nimble_slots_offered",): 2,
        ("nimble_slots_busy",): 1,
        ("nimble_model_info", "x", FINGERPRINT.id, READY.model, "x"): 1,
    }
    assert expected.items() <= scrape(monitor).items()


def test_answers_are_counted_by_name_only_for_a_watched_set(tmp_path):
    (tmp_path / "routing.json").write_text(json.dumps(ROUTING))
    monitor = monitor_with(watch_questions=[str(tmp_path / "routing.json")])
    answers = {
        "team": ChoiceAnswer(choice="sales", confidence=0.5, probabilities={"billing": 0.25, "sales": 0.75}),
        "urgent": NoulAnswer(noul=0.125, review=True),
    }
    answer(monitor, ROUTING | {"urgent": {"type": "noul", "threshold": 0.9}}, answers)
    answer(monitor, ROUTING | {"urgent": {"type": "noul", "instructions": "Reworded?"}}, answers)
    answer(monitor, {"secret": {"type": "noul"}}, {"secret": NoulAnswer(noul=1)})
    samples = scrape(monitor)
    assert {key[1:]: count for key, count in samples.items() if key[0] == "nimble_answers_total"} == {
        ("billing", "team", "routing"): 0,
        ("sales", "team", "routing"): 1,
        ("false", "urgent", "routing"): 1,
        ("true", "urgent", "routing"): 0,
    }
    assert samples["nimble_answer_confidence_sum", "noul"] == 0.75 + 0.75 + 1
    assert samples["nimble_answers_for_review_total",] == 2
    assert "secret" not in str(samples)


def test_tokens_computed_and_saved_add_up_to_a_whole_prompt_for_each_question(tiny_llama):
    job = job_from({"state": "The parcel is late.", "questions": questions_document("triage")})
    prompts = [tokens for _, tokens in open_layout(Settings(model=str(tiny_llama))).prompts(job)]
    monitor = monitor_with()
    with Classifier(tiny_llama, device="cpu") as classifier:
        monitor.observer.job_submitted(job, classifier.submit(job), 1)
    samples = scrape(monitor)
    computed, saved = samples["nimble_tokens_computed_total",], samples["nimble_tokens_saved_total",]
    assert computed + saved == sum(map(len, prompts))
    assert 0 < computed < saved / 2
    assert samples["nimble_device_busy_seconds_total",] == samples["nimble_job_run_seconds_sum",] > 0
    assert samples["nimble_job_queue_seconds_count",] == samples["nimble_job_tokenize_seconds_count",] == 1


def test_busy_time_counts_a_run_as_it_goes_by_its_lanes_share_and_never_falls():
    busy, running, waiting = BusyTime(), started_at(10.0), Ticket()
    busy.open(running, 2)
    busy.open(waiting, 2)
    assert busy.seconds(16.0) == 3
    running.run_ended_at = 15.0
    busy.close(running, 17.0)
    busy.close(waiting, 17.0)
    assert busy.seconds(100.0) == 3
    busy.open(started_at(100.0), 1)
    assert busy.seconds(101.0) == 3.5


def test_a_setting_that_cannot_work_is_refused_at_the_start(tmp_path):
    (tmp_path / "triage.json").write_text(json.dumps(ROUTING))
    with pytest.raises(SettingsError, match="two different sets are called triage"):
        monitor_with(questions="triage", watch_questions=[str(tmp_path / "triage.json")])
    with pytest.raises(SettingsError, match="set --metrics-addr"):
        Monitor(Settings(watch_questions=["triage"]))
    taken = monitor_with()
    with pytest.raises(SettingsError, match="metrics_addr: cannot listen"):
        Monitor(Settings(metrics_addr=taken.url.removeprefix("http://")))


def test_a_models_own_answers_are_counted_within_a_bound_and_leave_with_it():
    monitor = monitor_with()
    wide = Question("wide", "choice", None, tuple(Option(str(number), None) for number in range(1000)))
    monitor.observer.now_serving([ModelInfo("old", FINGERPRINT, questions=questions_from(ROUTING))])
    monitor.observer.now_serving(
        [ModelInfo("new", FINGERPRINT, questions=(wide, questions_from(ROUTING)[1]))]
    )
    for unfamiliar in (True, False, False):
        both = dict.fromkeys(("urgent", "other"), NoulAnswer(noul=0.75, unfamiliar=unfamiliar))
        answer(monitor, None, both, "new")
    found = scrape(monitor)
    assert {key[1:]: count for key, count in found.items() if key[0] == "nimble_answers_total"} == {
        ("false", "urgent", "model:new"): 0,
        ("true", "urgent", "model:new"): 3,
    }
    assert [found["nimble_trained_inputs_total", "new", value] for value in ("true", "false")] == [1, 2]


def test_a_catalogues_tasks_are_counted_apart_and_one_that_leaves_takes_its_series():
    monitor, own = monitor_with(), questions_from(ROUTING)[1:]
    tasks = [ModelInfo(name, FINGERPRINT, questions=own, is_default=False) for name in ("a", "b", "gone")]
    monitor.observer.now_serving(tasks)
    answer(monitor, None, {"urgent": NoulAnswer(noul=1, review=True)}, "a")
    monitor.observer.now_serving(tasks[:2])
    for task in ("a", "b", "gone", "secret"):
        answer(monitor, None, {"urgent": NoulAnswer(noul=1)}, task)
    monitor.observer.job_submitted(job_from({"model": "b", "state": "x"}), failed := Ticket(), 1)
    failed.set_exception(RuntimeError())
    found = scrape(monitor, AgentHealth(model="/tasks", tasks=tasks[:2]))
    assert {
        key[1:]: count for key, count in found.items() if key[0] == "nimble_task_jobs_total" and count
    } == {
        ("ok", "a"): 2,
        ("ok", "b"): 1,
        ("failed", "b"): 1,
    }
    assert [found["nimble_task_answers_total", "true", task] for task in "ab"] == [1, 0]
    assert [found["nimble_answers_total", "true", "urgent", f"model:{task}"] for task in "ab"] == [2, 1]
    assert sum(key[0] == "nimble_model_info" for key in found) == 1
    assert "gone" not in str(found)
    assert "secret" not in str(found)
