"""Integer products, held to plain products in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from nimble_worker import Classifier, ScoringError
from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.checkpoints.tensors import Matrix
from nimble_worker.core.errors import CorruptModelError
from nimble_worker.engine.devices import choose_device
from nimble_worker.engine.runtime import Runtime
from nimble_worker.engine.session import Interrupt
from nimble_worker.graph import w8a8
from nimble_worker.graph.builder import GraphBuilder, Target
from nimble_worker.store.build import write_graphs
from tests import tiny_models
from tests.reference_jobs import TICKET


def matrix_of(weights):
    return Matrix("weights", (range(len(weights)),), weights.shape[1], lambda rows: weights[rows])


@pytest.fixture
def multiplier(tmp_path):
    def build(weights, threads=2):
        graph = GraphBuilder(Target("cpu", "w8a8"))
        x = graph.input("x", np.float32, ["rows", weights.shape[1]])
        graph.output("logits", graph.linear(x, matrix_of(weights)), np.float32, ["rows", len(weights)])
        (folder := tmp_path / str(threads)).mkdir()
        write_graphs({"graph.onnx": graph}, folder, "a product", ignore_progress)
        session = Runtime(folder / "graph.onnx", choose_device("cpu"), threads).session()
        return lambda rows: session.run({"x": rows}, Interrupt())[0]

    return build


def noise(*shape):
    return np.random.RandomState(sum(shape)).standard_normal(shape).astype(np.float32)


def relative_errors(found, rows, weights):
    expected = rows.astype(np.float64) @ weights.T
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("width", [1, 33, 48, 768, 960, 4304])
def test_a_product_is_within_two_percent_at_any_width_and_loudness(multiplier, width):
    weights, rows = noise(200, width), noise(5, width) * np.float32([[1e-20], [1e-3], [1], [1e4], [1e20]])
    assert relative_errors(multiplier(weights)(rows), rows, weights).max() < 0.02


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_bytes_do_not_saturate(multiplier, sign):
    """On a CPU without VNNI, plain 8-bit weights lose 99% of this sum."""
    mixing = np.kron(w8a8.hadamard(16), w8a8.hadamard(16))
    level = np.tile(np.linalg.solve(mixing, np.ones(256)), (32, 1)).astype(np.float32)
    assert relative_errors(multiplier(sign * level)(level), level, sign * level).max() < 0.01


@given(st.integers(1, 70), st.integers(0, 2**16), st.sampled_from([0, 1, 100]))
def test_no_two_neighbouring_weights_can_overflow_sixteen_bits(width, seed, mean):
    weights = np.random.RandomState(seed).normal(mean, 1, (9, width)).astype(np.float32)
    steps, _ = w8a8.quantized_columns(
        "weights", [weights[:4], weights[4:]], 9, width, w8a8.Rotation.widest(width)
    )
    pairs = np.pad(steps.astype(int), ((0, width % 2), (0, 0))).reshape(-1, 2, 9)
    assert 255 * pairs.clip(min=0).sum(axis=1).max() < 2**15
    assert 255 * pairs.clip(max=0).sum(axis=1).min() >= -(2**15)


def test_an_outlier_does_not_drown_the_other_inputs(multiplier):
    """Unrotated, the outlier would set a step of 0.8, and the error would be over 20%."""
    weights, rows = noise(200, 768), noise(5, 768)
    rows[:, 7], weights[:, 7] = 100, 0
    assert relative_errors(multiplier(weights)(rows), rows, weights).max() < 0.1


def test_a_row_has_the_same_bits_beside_any_others_and_on_any_threads(multiplier):
    weights, rows = noise(300, 2048), noise(67, 2048)
    expected = multiplier(weights, threads=1)(rows[:2])
    rows[2:] *= 1e6
    rows[5] = np.nan
    for threads in (2, 3, 16):
        assert multiplier(weights, threads)(rows)[:2].tobytes() == expected.tobytes()


def test_zeros_give_zeros(multiplier):
    weights, rows = noise(20, 64), noise(3, 64)
    rows[1] = weights[4] = 0
    product = multiplier(weights)(rows)
    assert (product[1].tolist(), product[:, 4].tolist()) == ([0] * 20, [0] * 3)


def test_a_weight_that_is_no_number_is_refused_by_name(tmp_path):
    name = "encoder.block.1.layer.1.DenseReluDense.wi.weight"
    path = tiny_models.write_t5(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors[name][3, 4] = np.nan
    save_file(tensors, path)
    with pytest.raises(CorruptModelError, match=f"{name} holds a value that is not a finite number"):
        Classifier(tmp_path, precision="w8a8")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_no_number_does_not_become_one(multiplier, value):
    rows = noise(768, 768)
    np.fill_diagonal(rows, value)
    assert not np.isfinite(multiplier(noise(20, 768))(rows)).any()


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_a_nan_in_the_prompt_fails_its_own_job_and_no_other(tmp_path, family):
    model = getattr(tiny_models, f"write_{family}")(tmp_path)
    tensors = load_file(model / "model.safetensors")
    if family == "t5":
        letters = [piece for piece, _ in tiny_models.letter_tokenizer()["model"]["vocab"]]
        tensors["lm_head.weight"] = tensors["shared.weight"].copy()
        tensors["shared.weight"][letters.index(">"), 5] = np.nan
    else:
        tensors["model.embed_tokens.weight"][tiny_models.byte_tokenizer()["model"]["vocab"]["~"], 5] = np.nan
    save_file(tensors, model / "model.safetensors")
    with Classifier(model, precision="w8a8") as poisoned:
        before, bad, after = (poisoned.submit(job) for job in (TICKET, TICKET | {"state": "> ~"}, TICKET))
    assert isinstance(bad.exception(), ScoringError)
    assert before.result() == after.result()
