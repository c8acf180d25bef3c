"""A worker that is ready can serve its largest job, whether or not it ran one."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest

from nimble_worker import Classifier, ScoringError
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.settings import model_settings
from nimble_worker.engine import lanes, memory
from nimble_worker.engine.devices import choose_device
from nimble_worker.engine.session import Session
from nimble_worker.families.t5.runner import T5Spec
from nimble_worker.store.resolve import open_model
from tests.tiny_lfm2 import write_tiny_lfm2_vl


@pytest.fixture
def run_lengths(monkeypatch):
    run, lengths = Session.run, []

    def measured(session, feed, *arguments, **options):
        lengths.append(len(feed.get("tokens", ())))
        return run(session, feed, *arguments, **options)

    monkeypatch.setattr(Session, "run", measured)
    return lengths


@pytest.fixture(scope="module")
def tiny_vision(tmp_path_factory):
    return write_tiny_lfm2_vl(tmp_path_factory.mktemp("models") / "tiny-vision")


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_qwen", "tiny_t5", "tiny_vision"])
@pytest.mark.parametrize("precision", ["fp16", "w8a8"])
def test_the_largest_job_runs_only_where_memory_may_be_short(
    request, monkeypatch, run_lengths, model, precision
):
    with Classifier(request.getfixturevalue(model), precision=precision) as classifier:
        run_lengths.clear()
        monkeypatch.setattr(memory, "memory_free", lambda _: 10**11)
        classifier.warm_up()
        assert 0 < max(run_lengths) < 16
        monkeypatch.setattr(memory, "memory_free", lambda _: 10**8)
        classifier.warm_up()
        assert max(run_lengths) > 1000


def test_every_lane_needs_room_of_its_own(tiny_t5, monkeypatch, run_lengths):
    monkeypatch.setattr(T5Spec, "working_bytes", lambda *_: 600)
    monkeypatch.setattr(memory, "memory_free", lambda _: 1000)
    with Classifier(tiny_t5, lanes=2) as classifier:
        classifier.warm_up()
    assert [length > 1000 for length in run_lengths] == [True, True]


def test_a_limit_on_address_space_counts_as_well_as_free_memory():
    cpu, before = choose_device("cpu"), resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27, before[1]))
    try:
        found = memory.has_room(2**20, cpu), memory.has_room(2**28, cpu)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert found == (True, False)
    assert memory.has_room(2**28, cpu)


def run_the_largest_job_within(spec, share):
    """`share` of its bound is all the address space that this process has left."""
    cpu = choose_device("cpu")
    engine = lanes.Engine(spec, cpu, threads=2)
    engine.warm_up()
    limit = psutil.Process().memory_info().vms + int(share * spec.working_bytes(cpu))
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    engine.run_largest()


@pytest.mark.parametrize("model", ["tiny_qwen", "tiny_t5", "tiny_vision"])
def test_the_largest_job_fits_in_its_bound(request, model):
    settings = model_settings(model=request.getfixturevalue(model), precision="w8a8")
    spec = open_model(settings, "cpu", ignore_progress).spec
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as process:
        process.submit(run_the_largest_job_within, spec, 1).result()
        if model == "tiny_t5":
            with pytest.raises(ScoringError, match="alloc"):
                process.submit(run_the_largest_job_within, spec, 0.4).result()
