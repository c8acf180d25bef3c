"""The expected logits are those of transformers in fp32, in one pass; see scripts/lfm2_reference.py."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from nimble_worker import Classifier, ScoringError
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.settings import model_settings
from nimble_worker.engine import memory
from nimble_worker.engine.devices import choose_device
from nimble_worker.engine.lanes import Engine
from nimble_worker.engine.session import Session
from nimble_worker.families.lfm2 import tower_runner
from nimble_worker.graph.builder import GraphBuilder
from nimble_worker.prompts.plan import Plan
from nimble_worker.store.resolve import open_model
from tests.engine import cuda_stand_in
from tests.families.lfm2.test_contract import META
from tests.lfm2_jobs import CHECKPOINTS, gap_to_transformers, job_of, logits_for
from tests.support import run_command
from tests.tiny_lfm2 import TEXT_CONFIG, write_tiny_lfm2_vl

FP16_TOLERANCE = 0.02


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("lfm2")
    return {name: write(root / name) for name, (write, _) in CHECKPOINTS.items()}


@pytest.fixture(scope="module")
def model(folders):
    return open_model(model_settings(model=folders["vision"]), "cpu", ignore_progress)


@pytest.fixture
def runs(monkeypatch):
    """The feed of every run since the list was last cleared."""
    feeds, run = [], Session.run

    def recorded(session, feed, *arguments, **options):
        feeds.append(feed)
        return run(session, feed, *arguments, **options)

    monkeypatch.setattr(Session, "run", recorded)
    return feeds


def read(model, plan, **changes):
    with closing(Engine(replace(model.spec, **changes), choose_device("cpu"))) as engine:
        return np.array(engine.run(plan))


@pytest.mark.parametrize(
    ("checkpoint", "case"), [(name, case) for name, (_, cases) in CHECKPOINTS.items() for case in cases]
)
def test_the_logits_are_those_of_transformers(folders, checkpoint, case):
    with Classifier(folders[checkpoint], device="cpu") as classifier:
        assert gap_to_transformers(classifier, checkpoint, case) < 1e-3


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 1e-3), ("int8", 0.2), ("w8a8", 0.25)])
def test_a_smaller_precision_stays_near_fp32(folders, precision, tolerance):
    with Classifier(folders["vision"], device="cpu", precision=precision) as classifier:
        assert gap_to_transformers(classifier, "vision", "one image") < tolerance


@pytest.mark.parametrize("piece", [256, 37, 1])
def test_a_prefill_in_pieces_agrees_with_a_single_pass(model, runs, piece):
    plan = model.layout.plan(job_of("a strip" if piece == 1 else "tiled image"))
    whole = read(model, plan, prefill_tokens=4096)
    assert runs[-1]["split"][0] > 100
    runs.clear()
    np.testing.assert_allclose(read(model, plan, prefill_tokens=piece), whole, atol=1e-4, rtol=0)
    assert max(feed["split"][0] for feed in runs if "split" in feed) <= max(2, piece)


def test_each_tile_and_each_token_is_computed_once_for_all_questions(folders, runs):
    with Classifier(folders["vision"], device="cpu") as classifier:
        runs.clear()
        assert len(logits_for(classifier, "tiled image")) == 3
    # Two tiles, and a thumbnail of 672 x 384.
    assert [len(feed["pixels"]) for feed in runs if "pixels" in feed] == [256, 256, 252]
    pieces = [feed for feed in runs if "split" in feed]
    assert sum((feed["token_sources"] >= len(feed["tokens"])).sum() for feed in pieces) == 256 + 256 + 252
    assert [feed["split"][0] for feed in pieces[:-1]] == [256] * 3


def test_a_card_sets_the_pieces_and_another_length_is_another_fingerprint(tmp_path, runs):
    folder, fingerprints = write_tiny_lfm2_vl(tmp_path), set()
    for length in (96, 64):
        (folder / "meta.json").write_text(json.dumps(META | {"prefill_length": length}))
        with Classifier(folder, device="cpu") as classifier:
            runs.clear()
            fingerprints.add(classifier.submit(job_of("one image")).result().fingerprint.graph)
        assert max(feed["split"][0] for feed in runs if "split" in feed) == length
    assert len(fingerprints) == 2


def test_a_job_gives_the_same_bits_alone_and_under_load(folders):
    cases = ["a strip", "ticket", "tiled image"]
    with Classifier(folders["vision"], device="cpu", threads=1) as classifier:
        alone = {case: classifier.submit(job_of(case)).result().to_json() for case in cases}
    with Classifier(folders["vision"], device="cpu", threads=3, lanes=3) as classifier:
        classifier.warm_up()
        queued = [(case, classifier.submit(job_of(case))) for case in cases[::-1] * 3]
        assert [(case, ticket.result().to_json()) for case, ticket in queued] == [
            (case, alone[case]) for case, _ in queued
        ]


def test_warming_up_runs_the_largest_tile_where_memory_may_be_short(folders, runs, monkeypatch):
    monkeypatch.setattr(memory, "memory_free", lambda _: 10**8)
    with Classifier(folders["vision"], device="cpu") as classifier:
        classifier.warm_up()
    assert [len(feed["position_shares"]) for feed in runs if "pixels" in feed] == [1024]


def test_an_engine_without_a_tower_refuses_tiles(model, folders):
    text_only = open_model(model_settings(model=folders["text"]), "cpu", ignore_progress)
    with pytest.raises(ScoringError, match="no vision tower"):
        read(text_only, model.layout.plan(job_of("a strip")))


def test_the_tiny_checkpoint_would_show_two_tiles_swapped(model):
    plan = model.layout.plan(job_of("tiled image"))
    (tree,) = plan.trees
    left, right, thumbnail = tree.tiles
    swapped = (replace(left, start=right.start), replace(right, start=left.start), thumbnail)
    assert abs(read(model, Plan((replace(tree, tiles=swapped),))) - read(model, plan)).max() > 0.01


def test_the_tiny_checkpoint_would_show_positions_resized_without_antialiasing(folders, monkeypatch):
    def plain_bilinear(cells, size):
        places = (np.arange(size) + 0.5) * cells / size - 0.5
        return np.array([np.interp(places, range(cells), cell) for cell in np.eye(cells)], np.float32).T

    monkeypatch.setattr(tower_runner, "resize_shares", plain_bilinear)
    with Classifier(folders["vision"], device="cpu") as classifier:
        assert gap_to_transformers(classifier, "vision", "one image") < 1e-3, "stretching needs none"
        assert gap_to_transformers(classifier, "vision", "a strip") > 0.01


@pytest.mark.parametrize("part", ["prefix_offsets", "branch_offsets"])
def test_the_tiny_checkpoint_would_show_a_dropped_convolution_state(folders, tmp_path, monkeypatch, part):
    add_node = GraphBuilder.ops

    def forgetting(graph, count, kind, *inputs, **attributes):
        if kind == "ms.VarlenCausalConvWithState" and part in inputs:
            inputs = (*inputs[:4], graph.op("Mul", inputs[4], graph.constant(np.zeros(1))))
        return add_node(graph, count, kind, *inputs, **attributes)

    monkeypatch.setattr(GraphBuilder, "ops", forgetting)
    with Classifier(folders["text"], device="cpu", cache_dir=tmp_path) as classifier:
        assert gap_to_transformers(classifier, "text", "ticket") > 0.01


@pytest.mark.parametrize("tuning", [None, "fused-projections,blocks-256,cuda-graphs"])
def test_the_cuda_wiring_gives_the_logits_of_transformers_whatever_ran_before(monkeypatch, tmp_path, tuning):
    cuda_stand_in.install(monkeypatch)
    # The stand-in's cost grows with the context.
    folder = write_tiny_lfm2_vl(
        tmp_path / "model", text_config=TEXT_CONFIG | {"max_position_embeddings": 1200}
    )
    with Classifier(folder, cache_dir=tmp_path, gpu_tuning=tuning) as classifier:
        assert classifier.fingerprint.precision == "fp16"
        first = logits_for(classifier, "a strip")
        for case in ("tiled image", "ticket", "a strip"):
            assert gap_to_transformers(classifier, "vision", case) < FP16_TOLERANCE, case
        assert logits_for(classifier, "a strip") == first


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_real_cuda_graphs_pass_onnx_runtime_s_own_type_and_shape_checks(folders, tmp_path, precision):
    flags = ("--device", "cuda", "--precision", precision, "--output", tmp_path)
    done = run_command("pull", "--model", folders["vision"], *flags)
    assert done.returncode == 0, done.stderr
    # Kernels are looked for only after every node has been checked against its operator's schema.
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.*(SwiGLU|PagedAttention)"):
        onnxruntime.InferenceSession(tmp_path / "graph.onnx", providers=["CPUExecutionProvider"])
    tower = onnxruntime.InferenceSession(tmp_path / "vision.onnx", providers=["CPUExecutionProvider"])
    assert [output.type for output in tower.get_outputs()] == ["tensor(float16)"]
