import random
import threading
import weakref

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file, save_file

import nimble_worker
from nimble_worker import Classifier, InvalidJobError, ScoringError, SettingsError
from nimble_worker.core.errors import UnavailableError
from nimble_worker.engine.decoder_runner import DecoderRunner
from tests import tiny_models
from tests.reference_jobs import JOBS, TICKET
from tests.support import run_command


@pytest.fixture(scope="module")
def classifier(tiny_qwen):
    with Classifier(tiny_qwen, device="cpu") as loaded:
        yield loaded


def test_the_public_names_are_deliberate():
    assert [name for name in nimble_worker.__all__ if getattr(nimble_worker, name).__name__ == name] == [
        "AsyncFleetClassifier", "ChoiceAnswer", "Classifier", "DeadlineError", "DeviceError", "Fingerprint",
        "FingerprintMismatchError", "FleetClassifier", "HttpClassifier", "InvalidJobError", "ModelError",
        "NimbleError", "NoulAnswer", "QuarantinedError", "Result", "ScoreAnswer", "ScoringError",
        "SettingsError", "UnavailableError",
    ]  # fmt: skip


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_qwen", "tiny_t5"])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "w8a8"])
def test_the_same_bits_alone_at_saturation_on_any_lane_and_after_a_restart(request, model, precision):
    options = {"model": request.getfixturevalue(model), "device": "cpu", "precision": precision}
    jobs = [TICKET | {"state": "Parcel late. " * (1 + 5 * n), "logits": True} for n in range(4)]
    with Classifier(**options) as idle:
        alone = [idle.submit(job).result().to_json() for job in jobs]
    order = random.Random(1).choices(range(len(jobs)), k=16)
    with Classifier(**options, lanes=3) as busy:
        futures = [busy.submit(jobs[index]) for index in order]
    assert [future.result().to_json() for future in futures] == [alone[index] for index in order]
    assert len(set(alone)) == len(jobs)


def test_the_fingerprint_tells_apart_what_can_move_an_answer(classifier, tiny_qwen, tiny_adapter):
    def differences(**options):
        with Classifier(tiny_qwen, device="cpu", **options) as other:
            return {key for key, value in other.fingerprint.model_dump().items() if value != ours[key]}

    ours = classifier.fingerprint.model_dump()
    assert differences(lanes=2, threads=7) == set()
    assert differences(adapter=tiny_adapter) >= {"id", "weights"}
    assert differences(precision="int8") == {"id", "weights", "graph", "precision"}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "w8a8"])
def test_the_thread_count_moves_no_bit_or_is_in_the_fingerprint(tiny_llama, precision):
    results = []
    for threads in (1, 16):
        with Classifier(tiny_llama, device="cpu", precision=precision, threads=threads) as loaded:
            results.append(loaded.classify(**JOBS["many questions"], logits=True))
    if precision == "fp16":
        assert results[0].fingerprint.id != results[1].fingerprint.id
    else:
        assert results[0] == results[1]


def test_a_nan_fails_its_own_job_and_no_other(tmp_path):
    model = tiny_models.write_qwen(tmp_path / "poisoned")
    for shard in model.glob("*.safetensors"):
        tensors = load_file(shard)
        if (table := tensors.get("model.language_model.embed_tokens.weight")) is not None:
            table[tiny_models.byte_tokenizer()["model"]["vocab"]["~"]] = np.nan
            save_file(tensors, shard)
    with Classifier(model, device="cpu") as poisoned:
        before, bad, after = (poisoned.submit(job) for job in (TICKET, TICKET | {"state": "~"}, TICKET))
    assert isinstance(bad.exception(), ScoringError)
    assert before.result() == after.result()


def test_cancelling_drops_a_waiting_job_and_stops_a_running_one(classifier, monkeypatch):
    started, release, ran, run = threading.Event(), threading.Event(), [], DecoderRunner.run

    def held(lane, trees, interrupt):
        ran.append(len(trees[0].branches))
        started.set()
        assert release.wait(30)
        return run(lane, trees, interrupt)

    monkeypatch.setattr(DecoderRunner, "run", held)
    running = classifier.submit(JOBS["many questions"])
    assert started.wait(30)
    waiting, kept = classifier.submit(JOBS["long state"]), classifier.submit(TICKET)
    assert (waiting.cancel(), running.cancel()) == (True, False)
    release.set()
    assert list(kept.result().answers) == list(TICKET["questions"])
    assert isinstance(running.exception(), UnavailableError)
    assert ran == [35, 3]


def test_a_job_that_names_another_model_is_told_which_one_answered(classifier):
    def warnings(model):
        return classifier.submit(TICKET | {"model": model}).result().warnings

    assert warnings("jev-latest") == warnings("tiny-qwen") == ()
    assert warnings("nimble") == ("model: the job names another model than tiny-qwen, which answered it",)


def test_bad_arguments_are_refused_by_name(classifier, tiny_qwen):
    with pytest.raises(InvalidJobError, match="state: is blank"):
        classifier.classify(" ", "sentiment")
    with pytest.raises(SettingsError, match="threads"):
        Classifier(tiny_qwen, threads=0)
    with pytest.raises(SettingsError, match="takes the layout nimble or chat, not labels"):
        Classifier(tiny_qwen, layout="labels")


@pytest.mark.parametrize("failing", ["a run", "the load"])
def test_a_kept_error_does_not_keep_the_model(tiny_llama, monkeypatch, failing):
    sessions = weakref.WeakSet()

    def fail(session, *_):
        sessions.add(session)
        raise RuntimeError("out of memory")

    def load_and_run():
        if failing == "the load":
            monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", fail)
        with Classifier(tiny_llama, device="cpu") as loaded:
            monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", fail)
            loaded.warm_up()

    with pytest.raises(ScoringError) as kept:
        load_and_run()
    assert ("out of memory" in str(kept.value), len(sessions)) == (True, 0)


def test_a_closed_classifier_says_so(tiny_t5):
    with Classifier(tiny_t5, device="cpu") as closed:
        closed.warm_up()
    closed.close()
    with pytest.raises(UnavailableError, match="closed"):
        closed.classify("text", "sentiment")
    with pytest.raises(UnavailableError, match="closed"):
        closed.warm_up()


def test_onnx_runtime_sets_up_no_telemetry(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    assert run_command("classify", "Hi.", "-q", "sentiment", "--model", tiny_llama, **home).returncode == 0
    # With telemetry on, it stores a device id in a folder named Microsoft.
    assert [path.name for path in tmp_path.iterdir()] == ["nimble-worker"]
