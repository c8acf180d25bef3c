"""The chaos run of benchmarks/, with fewer jobs, and proof that its checks can fail."""

import json
import os

import pytest

from benchmarks import chaos
from benchmarks.chaos_load import Load, Outcome, compare_with_solo, job_numbered
from nimble_worker import Classifier
from tests.rigs.fakes import eventually


@pytest.mark.paddler
def test_no_fault_loses_a_job_changes_an_answer_or_leaks_a_slot(tmp_path):
    report = chaos.run(os.environ["PADDLER_BINARY"], 140, tmp_path)

    assert report.violations == []
    assert [act.jobs_struck > 0 for act in report.acts] == [True] * 8
    assert sum(report.answers_by_model.values()) == sum(act.jobs for act in report.acts)
    assert len(report.answers_by_model) == 2


def test_another_jobs_answer_or_an_unknown_fingerprint_counts_as_wrong(tiny_t5):
    with Classifier(tiny_t5, device="cpu") as classifier:
        answer = classifier.submit(job_numbered(0)).result().to_json()
        foreign = answer.replace(classifier.fingerprint.id, "0" * 16)
    outcomes = [Outcome(0, answer), Outcome(1, answer), Outcome(0, foreign)]

    assert compare_with_solo(outcomes, [tiny_t5], device="cpu") == ({"tiny-t5": 1}, [1, 0])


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
