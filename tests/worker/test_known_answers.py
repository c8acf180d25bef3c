"""The known-answer test on the CUDA stand-in, with every result rounded, and with each operator broken."""

import logging
import tempfile
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from nimble_worker import Classifier, DeviceError
from nimble_worker.checkpoints.tensors import RandomCheckpoint
from nimble_worker.core.settings import ModelSettings
from nimble_worker.doctor import gpu
from nimble_worker.engine import operator_samples
from nimble_worker.engine.operator_samples import OperatorSamples
from nimble_worker.families import registry
from nimble_worker.families.miniature import MiniatureCheckpoint, target_of
from nimble_worker.families.registry import family_from
from nimble_worker.graph.builder import GraphBuilder, Target
from nimble_worker.worker import known_answers
from nimble_worker.worker.known_answers import TOLERANCE, check_miniature, check_operators
from tests import tiny_lfm2, tiny_models
from tests.dry_run.full_size import CONFIGS
from tests.engine import cuda_stand_in
from tests.engine.cuda_stand_in import DEVICE
from tests.reference_jobs import TICKET
from tests.store.ollaya_bundle import write_bundle

FAMILIES = ["llama", "nimble", "lfm2-vl", "flan-t5-base", "dinov2"]
VARIANTS = CONFIGS | {
    "relu t5": tiny_models.T5_CONFIG,
    "qwen without delta rule": CONFIGS["nimble"] | {"num_hidden_layers": 1, "full_attention_interval": 1},
    "qwen without attention": CONFIGS["nimble"] | {"num_hidden_layers": 1},
    "lfm2 without convolution": CONFIGS["lfm2"] | {"full_attn_idxs": None},
    "other activations": tiny_lfm2.VL_CONFIG
    | {
        "projector_hidden_act": "gelu_pytorch_tanh",
        "vision_config": tiny_lfm2.VL_CONFIG["vision_config"] | {"hidden_act": "gelu"},
    },
}
# These pick or rearrange values, or give indices.
NO_ARITHMETIC = {"Cast", "Concat", "Gather", "GatherND", "Max", "Min", "Reshape", "Shape", "Split", "Sub"}


def cuda_graphs(family, checkpoint, target):
    builders = family.graphs(checkpoint, target, range(2), 64)
    return [builder.finish().graph for builder in builders.values()]


class Miniature(NamedTuple):
    family: object
    target: Target


def read_off(graphs):
    return Miniature(registry.miniature_of(graphs), target_of(graphs))


def operators(graphs):
    return {node.op_type for graph in graphs for node in graph.node}


@cache
def miniature_of(name, precision="fp16"):
    """Read off the real CUDA graph, so call it before the stand-in is installed."""
    target = Target("cuda", precision, ("exact-norm",))
    return read_off(cuda_graphs(family_from(CONFIGS[name]), RandomCheckpoint(), target))


def alter(monkeypatch, change):
    """The stand-in, with `change(graph, kind, value)` applied to each CUDA node's first output."""
    cuda_stand_in.install(monkeypatch)
    add_node, within = GraphBuilder.ops, []

    def altered(graph, count, kind, *inputs, **attributes):
        if within or graph.target.device == "cpu":
            return add_node(graph, count, kind, *inputs, **attributes)
        within.append(kind)
        first, *rest = add_node(graph, count, kind, *inputs, **attributes)
        last = len(graph._nodes) - 1
        first = change(graph, kind.removeprefix("ms."), first)
        # The builder goes on to edit its last node; ONNX Runtime sorts them.
        graph._nodes.append(graph._nodes.pop(last))
        within.clear()
        return [first, *rest]

    monkeypatch.setattr(GraphBuilder, "ops", altered)


def zeroing(broken):
    return lambda graph, kind, value: graph.op("Sub", value, value) if kind == broken else value


def rounding_to(dtype):
    def change(graph, kind, value):
        # Add and Mul also work on positions and shapes.
        if kind in NO_ARITHMETIC or (kind in ("Add", "Mul") and graph.dtype == np.float32):
            return value
        return graph.op("CastLike", graph.cast(value, dtype), value)

    return change


@pytest.mark.parametrize("tunings", [(), ("exact-norm",), ("fused-projections",)])
@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", VARIANTS)
def test_the_miniature_has_every_operator_of_the_model(name, precision, tunings):
    config = VARIANTS[name] | {"num_hidden_layers": 4} if name == "nimble" else VARIANTS[name]
    graphs = cuda_graphs(family_from(config), RandomCheckpoint(), Target("cuda", precision, tunings))
    miniature = read_off(graphs)

    small = cuda_graphs(miniature.family, MiniatureCheckpoint(), miniature.target)

    assert miniature.target.precision == precision
    for own, tiny in zip(graphs, small, strict=True):
        assert operators([own]) <= operators([tiny])


def test_the_miniature_has_the_heads_of_the_model():
    nimble, tower = miniature_of("nimble").family, miniature_of("lfm2-vl").family.vision_config
    assert (nimble.head_size, nimble.linear_key_head_dim, nimble.linear_value_head_dim) == (256, 128, 128)
    assert len(nimble.rope_parameters.frequencies(256)) == 32
    assert nimble.num_attention_heads // nimble.num_key_value_heads == 4
    assert tower.hidden_size // tower.num_attention_heads == 72
    assert miniature_of("flan-t5-base").family.d_kv == 64


@pytest.mark.parametrize("precision", ["fp16", "int8"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_device_that_rounds_every_result_to_fp16_passes_with_room_to_spare(monkeypatch, name, precision):
    miniature = miniature_of(name, precision)
    alter(monkeypatch, rounding_to(np.float16))
    error = check_miniature(*miniature, DEVICE, frozenset())
    print(f"{name} in {precision}: {error:.4f}")
    assert 0 < error < TOLERANCE / 5


@pytest.mark.parametrize("name", FAMILIES)
def test_a_device_on_which_any_one_operator_computes_nothing_fails_by_far(monkeypatch, name):
    miniature, errors = miniature_of(name), {}
    kinds = operators(cuda_graphs(miniature.family, MiniatureCheckpoint(), miniature.target))
    monkeypatch.setattr(known_answers, "TOLERANCE", float("inf"))
    # T5's Add and Mul also make shapes, so there the run fails outright.
    for kind in sorted(kinds - NO_ARITHMETIC - ({"Add", "Mul"} if name == "flan-t5-base" else set())):
        with monkeypatch.context() as patch:
            alter(patch, zeroing(kind))
            errors[kind] = check_miniature(*miniature, DEVICE, frozenset())
    print(f"{name}: {min(errors.values()):.2f} with {min(errors, key=errors.get)}")
    assert min(errors.values()) > 5 * TOLERANCE, errors


@pytest.mark.parametrize("name", ["nimble", "lfm2-vl"])
def test_a_device_whose_branches_lose_the_prefix_s_state_fails(monkeypatch, name):
    miniature = miniature_of(name)

    def forgetting(graph, kind, value):
        is_fork = any(value in node.output and "branch_parents" in node.input for node in graph._nodes)
        return graph.op("Sub", value, value) if is_fork else value

    alter(monkeypatch, forgetting)
    with pytest.raises(DeviceError, match="failed the known-answer test"):
        check_miniature(*miniature, DEVICE, frozenset())


def test_a_right_device_passes_for_a_folder_that_was_built_without_exact_norm(monkeypatch):
    graphs = cuda_graphs(family_from(CONFIGS["nimble"]), RandomCheckpoint(), Target("cuda", "fp16"))
    miniature = read_off(graphs)
    cuda_stand_in.install(monkeypatch)
    assert miniature.target.tunings == ()
    assert check_miniature(*miniature, DEVICE, frozenset()) < TOLERANCE / 5


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_wrong_device_is_refused_and_the_cpu_is_not_used_instead(monkeypatch, tmp_path, tiny_qwen, device):
    alter(monkeypatch, zeroing("GatedDeltaNet"))
    with pytest.raises(DeviceError, match=f"{DEVICE.model} failed the known-answer test"):
        Classifier(tiny_qwen, device=device, cache_dir=tmp_path)


def test_an_answer_that_is_not_a_number_fails(monkeypatch):
    miniature = miniature_of("llama")
    alter(monkeypatch, lambda graph, kind, value: graph.op("Sqrt", value) if kind == "Gemm" else value)
    with pytest.raises(DeviceError, match="are not all numbers"):
        check_miniature(*miniature, DEVICE, frozenset())


def test_a_missing_temporary_folder_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(DeviceError, match="TMPDIR"):
        check_miniature(*miniature_of("llama"), DEVICE, frozenset())


def test_doctor_passes_a_right_device_and_downloads_nothing(monkeypatch, tmp_path):
    cuda_stand_in.install(monkeypatch)
    finding = gpu.check_answers(ModelSettings(model="nimble", cache_dir=str(tmp_path / "cache")), DEVICE)
    assert finding.status == "ok"
    assert not (tmp_path / "cache").exists()


def test_a_bundle_serves_on_a_right_device_with_a_sample_of_each_operator(monkeypatch, tmp_path, tiny_llama):
    cuda_stand_in.install(monkeypatch)
    bundle = write_bundle(tmp_path / "bundle", tiny_llama, tmp_path / "blob")
    samples = OperatorSamples.of(onnx.load(bundle / "model.onnx", load_external_data=False))
    assert samples.untested == ()
    assert {"Attention", "RMSNormalization", "RotaryEmbedding"} < set(samples.operators)
    with Classifier(bundle) as classifier:
        assert classifier.classify(TICKET["state"], TICKET["questions"]).fingerprint.device.startswith("cuda")


def all_samples(opset):
    known = [kind for kind in operator_samples._CALLS if onnx.defs.has(kind, opset, "")]
    return OperatorSamples(tuple(known), (), opset, has_fp16=True)


@pytest.mark.parametrize("opset", [14, 20, 23])
def test_every_operator_s_sample_passes_in_fp16_with_room_to_spare(opset):
    assert 0 < check_operators(all_samples(opset), DEVICE) < TOLERANCE / 5


def test_a_device_that_gives_zeros_fails_every_operator_s_sample(monkeypatch):
    outputs = known_answers._outputs

    def dead(samples, element, device):
        return {
            name: values * (device != DEVICE) for name, values in outputs(samples, element, device).items()
        }

    monkeypatch.setattr(known_answers, "_outputs", dead)
    for kind in all_samples(23).operators:
        with pytest.raises(DeviceError, match=f"the results of {kind} in fp32"):
            check_operators(replace(all_samples(23), operators=(kind,)), DEVICE)


def test_operators_in_a_subgraph_are_found_and_those_without_a_sample_are_named(caplog):
    inner = [
        helper.make_node("Exp", ["a"], ["b"]),
        helper.make_node("Cast", ["b"], ["c"], to=TensorProto.FLOAT16),
    ]
    nodes = [
        helper.make_node("Loop", [], ["d"], body=helper.make_graph(inner, "body", [], [])),
        helper.make_node("QuickGelu", ["d"], ["e"], domain="com.microsoft"),
    ]
    model = helper.make_model(
        helper.make_graph(nodes, "outer", [], []), opset_imports=[helper.make_opsetid("", 20)]
    )
    samples = OperatorSamples.of(model)
    assert (samples.operators, samples.has_fp16) == (("Exp", "MatMul"), True)
    with caplog.at_level(logging.WARNING, "nimble_worker"):
        check_operators(samples, DEVICE)
    assert caplog.records[0].operators == ("com.microsoft.QuickGelu",)
