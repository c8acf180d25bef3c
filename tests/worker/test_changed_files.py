"""Whatever happens to a model's files, its fingerprint never stands for other bits."""

import asyncio
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from nimble_worker import Classifier, UnavailableError
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.errors import FilesChangedError
from nimble_worker.core.job import job_from
from nimble_worker.core.settings import model_settings
from nimble_worker.engine import private_weights, runtime
from nimble_worker.store.exports import export_build
from nimble_worker.worker.loaded_model import LoadedModel
from nimble_worker.worker.pipeline import Pipeline
from nimble_worker.worker.startup import find_model, start_engine
from tests.rigs.fakes import eventually
from tests.store.ollaya_bundle import write_bundle
from tests.tiny_lfm2 import write_tiny_lfm2_vl

QUESTIONS = {"team": {"type": "choice", "criteria": ["billing", "shipping"]}}
UNSEEN = "XYZ ~^|{} 9876"


def overwrite(folder):
    """In place and with the same size."""
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[::-1])


def truncate(folder):
    for path in folder.iterdir():
        path.write_bytes(b"")


def rename(folder):
    folder.rename(folder.with_name("elsewhere"))


def picture():
    Image.new("RGB", (40, 40), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pull(checkpoint, folder, precision="auto"):
    export_build(model_settings(model=checkpoint, precision=precision), "cpu", folder, ignore_progress)
    return folder


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return write_tiny_lfm2_vl(tmp_path_factory.mktemp("models") / "tiny-vision")


@pytest.fixture
def lazy_tables(monkeypatch):
    """As a real model's are, whose embeddings are large."""
    monkeypatch.setattr(private_weights, "_BLOCK_BYTES", 1)


@pytest.mark.parametrize(
    ("model", "precision", "job"),
    [
        ("tiny_llama", "fp32", {"questions": QUESTIONS}),
        ("tiny_llama", "int8", {"questions": QUESTIONS}),
        ("tiny_qwen", "fp16", {"questions": QUESTIONS}),
        ("tiny_t5", "w8a8", {"questions": QUESTIONS}),
        ("vision", "auto", {"questions": QUESTIONS, "images": [picture()]}),
        ("many_labels", "auto", {}),
        ("image_classifier", "auto", {"state": "", "images": [picture()]}),
    ],
)
def test_a_loaded_model_needs_none_of_its_files(request, tmp_path, model, precision, job):
    folder = pull(request.getfixturevalue(model), tmp_path / "model", precision)
    job = {"state": "late", "logits": True} | job
    with Classifier(folder) as first, Classifier(folder) as second:
        before = first.classify(**job)
        assert not private_weights.is_any_mapped(folder.iterdir())
        truncate(folder)
        shutil.rmtree(folder)
        assert second.classify(**job) == before
        if model != "vision":
            second.warm_up()


def test_a_bundle_s_weights_are_private_too(tiny_llama, tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    with Classifier(write_bundle(tmp_path / "bundle", tiny_llama, blobs / "0")) as classifier:
        before = classifier.classify("late", QUESTIONS, logits=True)
        overwrite(blobs)
        assert classifier.classify("late", QUESTIONS, logits=True) == before


def test_a_matrix_that_the_runtime_does_not_repack_is_private_too(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(private_weights, "_is_packed", lambda *_: True)
    with Classifier(folder := pull(tiny_llama, tmp_path / "model")) as classifier:
        before = classifier.classify("late", QUESTIONS, logits=True)
        overwrite(folder)
        assert classifier.classify("late", QUESTIONS, logits=True) == before


@pytest.mark.parametrize("change", [shutil.rmtree, rename])
@pytest.mark.parametrize(
    ("model", "precision"), [("tiny_llama", "fp16"), ("tiny_t5", "fp32"), ("tiny_t5", "w8a8")]
)
def test_rows_that_are_read_late_give_the_same_bits_and_outlast_the_folder(
    request, tmp_path, model, precision, change
):
    folder = pull(request.getfixturevalue(model), tmp_path / "model", precision)
    with Classifier(folder) as whole:
        request.getfixturevalue("lazy_tables")
        with Classifier(folder) as lazy:
            change(folder)
            found, expected = (each.classify(UNSEEN, QUESTIONS, logits=True) for each in (lazy, whole))
    assert found == expected


@pytest.mark.parametrize("change", [overwrite, truncate])
@pytest.mark.parametrize(("model", "questions"), [("tiny_t5", QUESTIONS), ("many_labels", None)])
def test_a_row_that_has_changed_stops_the_model(request, lazy_tables, tmp_path, model, questions, change):
    folder = pull(request.getfixturevalue(model), tmp_path / "model")
    known, new = (job_from({"state": s, "questions": questions, "logits": True}) for s in ("late", UNSEEN))

    async def ask():
        loaded = await LoadedModel(Pipeline(model_settings(model=folder), ignore_progress)).start()
        before = await loaded.score(known)
        change(folder)
        assert await loaded.score(known) == before
        for job in (new, known):
            with pytest.raises(UnavailableError, match=r"weights\.bin has changed"):
                await loaded.score(job)
        assert "has changed" in (await loaded.health()).obstacle
        await loaded.close()

    asyncio.run(ask())


def test_an_agent_builds_overwritten_weights_again_and_gives_the_same_bits(
    tiny_t5, lazy_tables, tmp_path, listener, start_worker
):
    with Classifier(tiny_t5, threads=1) as untouched:
        expected = json.loads(untouched.classify(UNSEEN, {"q": {"type": "noul"}}).to_json())
    settings = model_settings(model=tiny_t5, cache_dir=tmp_path, threads=1)
    start_worker(listener, make_pipeline=lambda *_: Pipeline(settings, ignore_progress))
    peer = listener.greet().until_serving()

    (weights,) = tmp_path.rglob("weights.bin")
    weights.write_bytes(weights.read_bytes()[::-1])

    error = peer.ask("changed", UNSEEN)["error"]
    assert (error["code"], error["retryable"]) == ("unavailable", True)
    peer.until(lambda: peer.slots_shown == [0, 2, 0, 2])
    assert peer.ask("again", UNSEEN) == expected


def test_the_library_says_to_load_the_model_again(tiny_t5, lazy_tables, tmp_path):
    with Classifier(folder := pull(tiny_t5, tmp_path / "model")) as classifier:
        overwrite(folder)
        with pytest.raises(UnavailableError, match="load the model again") as raised:
            classifier.classify(UNSEEN, QUESTIONS)
    assert raised.value.retryable


@pytest.mark.parametrize("change", [overwrite, truncate, shutil.rmtree])
@pytest.mark.parametrize("kind", ["pulled", "built now", "cached", "bundle"])
def test_a_change_between_hashing_and_loading_is_a_retryable_error(tiny_llama, tmp_path, kind, change):
    model = pull(tiny_llama, tmp_path / "model") if kind == "pulled" else tiny_llama
    if kind == "bundle":
        (tmp_path / "blobs").mkdir()
        model = write_bundle(tmp_path / "bundle", tiny_llama, tmp_path / "blobs" / "0")
    settings = model_settings(model=model, cache_dir=tmp_path / "cache")
    for _ in range(1 + (kind == "cached")):
        found = find_model(settings, ignore_progress)
    change(tmp_path / "blobs" if kind == "bundle" else found.model.spec.path.parent)
    with pytest.raises(FilesChangedError):
        start_engine(found, settings)


@pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's")
def test_a_writer_waits_while_the_file_is_mapped_and_the_load_then_fails(tiny_llama, tmp_path, monkeypatch):
    weights = pull(tiny_llama, tmp_path / "model") / "weights.bin"
    size, open_privately, writers = weights.stat().st_size, runtime.Runtime._open_privately, []

    def under_a_writer(self, graph):
        writers.append(subprocess.Popen(["cp", "/dev/null", weights]))
        eventually(lambda: "BREAKING" in Path("/proc/locks").read_text() or writers[0].poll() is not None)
        assert weights.stat().st_size == size
        writers.append("it waited")
        return open_privately(self, graph)

    def session_after_the_write(self, session=runtime.Runtime.session):
        writers[0].wait()
        return session(self)

    monkeypatch.setattr(runtime.Runtime, "_open_privately", under_a_writer)
    monkeypatch.setattr(runtime.Runtime, "session", session_after_the_write)
    with pytest.raises(FilesChangedError):
        Classifier(weights.parent)
    assert writers[1:] == ["it waited"]
