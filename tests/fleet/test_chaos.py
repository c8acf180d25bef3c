"""The chaos run of benchmarks/, with fewer jobs, and proof that its checks can fail."""

import json
import os

import pytest

from benchmarks import chaos
from benchmarks.chaos_faults import Act
from benchmarks.chaos_load import Load, Outcome, compare_with_solo, job_numbered
from nimble_worker import Classifier
from tests.rigs.fakes import eventually
from tests.tiny_encoders import write_encoder


@pytest.mark.paddler
def test_no_fault_loses_a_job_changes_an_answer_or_leaks_a_slot(tmp_path):
    encoders = [write_encoder(tmp_path / family, family) for family in ("bert", "mpnet")]

    report = chaos.run(os.environ["PADDLER_BINARY"], 600, encoders, tmp_path)

    assert report.violations == []
    assert [act.name for act in report.acts if not act.jobs_struck] == ["no fault"]
    assert sum(report.answers_by_task.values()) == sum(act.jobs for act in report.acts)
    assert len(report.answers_by_task) == 5


def test_another_jobs_answer_or_an_unknown_fingerprint_counts_as_wrong(routing):
    with Classifier(routing, device="cpu") as classifier:
        answer = classifier.submit(job_numbered(0)).result().to_json()
        foreign = answer.replace(classifier.fingerprint.id, "0" * 16)
    outcomes = [Outcome(0, answer), Outcome(1, answer), Outcome(0, foreign)]

    counts, wrong = compare_with_solo(outcomes, [routing], device="cpu")

    assert (list(counts.values()), wrong) == ([1], [1, 0])


def test_growing_memory_and_a_job_that_costs_three_workers_are_violations():
    acts = [
        Act("job killed workers", 1, 9, [], 0, 3, {}, 1.0),
        Act("no fault", 0, 9, [], 0, 0, {"worker-1": (100, 101), "gateway": (100, 120)}, 1.0),
    ]

    assert chaos.Report(acts, {}, []).violations == [
        "job killed workers: it cost 3 workers",
        "gateway grew from 100 to 120 MB",
    ]


@pytest.mark.parametrize(
    "reply", [json.dumps({"error": {"code": "unavailable"}}), "", ConnectionResetError()]
)
def test_a_job_that_fails_is_counted_and_never_sent_again(reply):
    sent = []

    def send(job):
        sent.append(job["state"])
        if isinstance(reply, Exception):
            raise reply
        return reply

    with Load(send, iter(range(10**9))) as load:
        eventually(lambda: load.outcomes)

    assert len(set(sent)) == len(sent) == len(load.outcomes)
    assert all(outcome.error for outcome in load.outcomes)
