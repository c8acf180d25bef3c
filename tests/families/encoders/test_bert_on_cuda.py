"""The CUDA wiring in fp16, on the CPU's kernels, and the known-answer test's miniature of it."""

import pytest

from nimble_worker import DeviceError
from nimble_worker.checkpoints.tensors import RandomCheckpoint
from nimble_worker.families.miniature import MiniatureCheckpoint
from nimble_worker.families.registry import family_from
from nimble_worker.graph.builder import Target
from nimble_worker.worker.known_answers import check_miniature
from tests.dry_run.full_size import TEXT_ENCODERS
from tests.engine import cuda_stand_in
from tests.families.encoders.rig import REFERENCE, outputs
from tests.tiny_encoders import WRITERS
from tests.worker.test_known_answers import alter, cuda_graphs, operators, read_off, zeroing


def graphs_of(name, **changes):
    family = family_from(TEXT_ENCODERS[name] | changes)
    return cuda_graphs(family, RandomCheckpoint(), Target("cuda", "fp16"))


@pytest.mark.parametrize("case", ["mpnet", "roberta classifier", "cls pooling"])
def test_the_cuda_wiring_gives_the_reference_s_values(monkeypatch, tmp_path, case):
    cuda_stand_in.install(monkeypatch)
    assert 2e-5 < abs(outputs(WRITERS[case](tmp_path)) - REFERENCE[case]).max() < 0.01


@pytest.mark.parametrize("activation", ["gelu", "gelu_new", "relu"])
@pytest.mark.parametrize("name", TEXT_ENCODERS)
def test_the_miniature_has_the_model_s_operators_and_size_of_head(name, activation):
    graphs = graphs_of(name, hidden_act=activation)
    family, target = read_off(graphs)
    assert operators(graphs) == operators(cuda_graphs(family, MiniatureCheckpoint(), target))
    assert family.hidden_size // family.num_attention_heads == (32 if name == "minilm" else 64)


@pytest.mark.parametrize("broken", ["MultiHeadAttention", "BiasGelu", "SkipLayerNormalization", "Softmax"])
def test_the_known_answer_test_finds_a_broken_operator(monkeypatch, broken):
    miniature = read_off(graphs_of("minilm"))
    alter(monkeypatch, zeroing(broken))
    with pytest.raises(DeviceError, match="failed the known-answer test"):
        check_miniature(*miniature, cuda_stand_in.DEVICE, frozenset())
