"""Small jobs pass between a heavy one's runs, and neither's bits show it."""

import base64
import itertools
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from nimble_worker import Classifier, ScoringError, UnavailableError
from nimble_worker.engine import decoder_runner
from nimble_worker.engine.schedule import limits_for
from nimble_worker.engine.session import Session
from nimble_worker.worker import run_queue
from nimble_worker.worker.ticket import Ticket
from tests.engine import cuda_stand_in
from tests.rigs.fakes import PATIENCE
from tests.store.ollaya_bundle import write_bundle
from tests.tiny_lfm2 import write_tiny_lfm2_vl
from tests.worker.test_changed_files import picture

TEXT = "my card was charged twice, and the parcel never came. "
PICTURE = "data:image/png;base64," + base64.b64encode(picture()).decode()


def asking(questions, state):
    asked = {f"q{n}": {"type": "noul", "instructions": f"Is it number {n}?"} for n in range(questions)}
    return {"state": state, "questions": asked or None, "logits": True}


SMALL, HEAVY = asking(1, "late"), asking(6, TEXT)


@pytest.fixture(autouse=True)
def _heavy_at_once(monkeypatch):
    """A tiny model's runs are all short, and its context holds few questions."""
    monkeypatch.setattr(run_queue, "_HEAVY_SECONDS", 0)
    monkeypatch.setattr(run_queue, "_HEAVY_RATIO", 2)
    monkeypatch.setattr(decoder_runner, "limits_for", lambda *of: replace(limits_for(*of), branches=2))


@pytest.fixture
def bundle(tiny_llama, tmp_path):
    return write_bundle(tmp_path / "bundle", tiny_llama, tmp_path / "blob")


@pytest.fixture
def vision(tmp_path):
    return write_tiny_lfm2_vl(tmp_path / "vision")


@contextmanager
def after_runs(steps):
    """Each of the next runs on the device is followed by one of the steps."""
    run, steps = Session.run, iter(steps)

    def followed(*arguments, **options):
        outcome = run(*arguments, **options)
        next(steps, lambda: None)()
        return outcome

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "run", followed)
        yield


def race(classifier, first, *others, then=()):
    """The others arrive during the first job's first run. Gives all their tickets, once they are done."""
    tickets = []
    with after_runs([lambda: tickets.extend(map(classifier.submit, others)), *then]):
        (ticket := classifier.submit(first)).exception(PATIENCE)
        for other in tickets:
            other.exception(PATIENCE)
    return ticket, *tickets


@pytest.mark.parametrize(
    ("model", "precision", "small", "heavy"),
    [
        ("tiny_llama", "auto", SMALL, HEAVY),
        ("tiny_qwen", "auto", SMALL, HEAVY),
        ("tiny_t5", "fp32", SMALL, HEAVY),
        ("tiny_t5", "w8a8", SMALL, asking(20, TEXT)),
        ("bundle", "auto", SMALL, HEAVY),
        ("vision", "auto", SMALL, HEAVY | {"images": [PICTURE]}),
        ("routing", "auto", asking(0, "late"), asking(0, TEXT * 60)),
    ],
)
def test_a_small_job_passes_a_heavy_one_and_both_keep_their_bits(request, model, precision, small, heavy):
    with Classifier(request.getfixturevalue(model), precision=precision) as classifier:
        alone = [classifier.submit(job).result() for job in (heavy, small)]
        slow, quick = race(classifier, heavy, small)
    assert slow.run_started_at < quick.run_started_at < quick.run_ended_at < slow.run_ended_at
    assert [slow.result(), quick.result()] == alone


def test_a_small_job_also_passes_heavy_ones_that_wait_and_those_keep_their_order(tiny_t5):
    with Classifier(tiny_t5, precision="fp32") as classifier:
        first, *heavy, refused, quick = race(classifier, *[HEAVY] * 4, asking(1, TEXT * 9000), SMALL)
    assert refused.exception().code == "prompt_too_long"
    assert quick.run_ended_at < first.run_ended_at <= min(ticket.run_started_at for ticket in heavy)


def test_on_a_gpu_no_job_passes_inside_a_tree_whose_blocks_it_would_overwrite(tiny_llama, monkeypatch):
    cuda_stand_in.install(monkeypatch)
    with Classifier(tiny_llama) as classifier:
        alone = classifier.submit(heavy := asking(3, TEXT)).result()
        assert race(classifier, heavy, SMALL)[0].result() == alone


def test_small_jobs_without_end_do_not_starve_a_heavy_one(tiny_t5):
    with Classifier(tiny_t5) as classifier:
        tickets = []
        with after_runs(itertools.repeat(lambda: tickets.append(classifier.submit(SMALL)))):
            heavy = classifier.submit(asking(12, TEXT))
            heavy.result(PATIENCE)
    assert heavy.paused_seconds > 0
    assert tickets[0].is_answered


def test_a_small_job_that_fails_as_it_passes_fails_alone(tiny_t5):
    def fail():
        raise ScoringError("poisoned")

    with Classifier(tiny_t5, precision="fp32") as classifier:
        alone = classifier.submit(HEAVY).result()
        slow, quick = race(classifier, HEAVY, SMALL, then=[fail])
    assert (slow.result(), str(quick.exception())) == (alone, "poisoned")


def test_ctrl_c_on_a_caller_s_thread_answers_the_job_that_was_passing_there(routing):
    def ctrl_c():
        raise KeyboardInterrupt

    small, tickets = asking(0, "late"), []
    with Classifier(routing) as classifier:
        steps = [lambda: tickets.append(classifier.submit(small)), ctrl_c]
        with after_runs(steps), pytest.raises(KeyboardInterrupt):
            classifier.classify(TEXT * 60)
        assert isinstance(tickets[0].exception(PATIENCE), UnavailableError)
        assert classifier.submit(small).result(PATIENCE).answers


def test_a_pause_counts_neither_towards_a_run_s_deadline_nor_as_its_time_on_the_device(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 12.0)
    monkeypatch.setattr("nimble_worker.worker.ticket.time", clock)
    (ticket := Ticket()).start_run(10.0, 1.0, lambda: None)
    with ticket.paused():
        assert (ticket.is_on_device, ticket.run_seconds(15.0)) == (False, 2.0)
        clock.monotonic = lambda: 19.0
    assert (ticket.is_on_device, ticket.run_seconds(20.0)) == (True, 3.0)
