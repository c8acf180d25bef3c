"""The expected values are transformers' and sentence-transformers'; see scripts/encoder_reference.py."""

import json
import math

import numpy as np
import pytest

from nimble_worker import DeviceError, ModelError
from nimble_worker.families.encoders.deberta import _rounded
from nimble_worker.worker.known_answers import check_miniature
from tests.engine import cuda_stand_in
from tests.families.encoders.rig import outputs
from tests.families.encoders.test_bert_on_cuda import graphs_of
from tests.tiny_deberta_modernbert import FIXTURE, WRITERS
from tests.worker.test_known_answers import alter, read_off, zeroing

REFERENCE = json.loads(FIXTURE.read_text())


def gap(folder, case, **settings):
    return np.abs(outputs(WRITERS[case](folder), **settings) - REFERENCE[case]).max()


@pytest.mark.parametrize("case", WRITERS)
def test_a_tiny_checkpoint_gives_the_reference_s_values(tmp_path, case):
    assert gap(tmp_path, case) < 2e-5


@pytest.mark.parametrize("case", ["deberta", "modernbert"])
def test_w8a8_stays_near_fp32(tmp_path, case):
    assert 2e-5 < gap(tmp_path, case, precision="w8a8") < 0.05


@pytest.mark.parametrize("case", ["deberta classifier", "modernbert classifier"])
def test_the_cuda_wiring_gives_the_reference_s_values(monkeypatch, tmp_path, case):
    cuda_stand_in.install(monkeypatch)
    assert 2e-5 < gap(tmp_path, case) < 0.01


@pytest.mark.parametrize(
    ("name", "broken"),
    [("deberta", "GatherElements"), ("modernbert", "RotaryEmbedding")],
)
def test_the_known_answer_test_finds_a_broken_operator(monkeypatch, name, broken):
    miniature = read_off(graphs_of(name))
    assert check_miniature(*miniature, cuda_stand_in.DEVICE, frozenset()) < 0.02
    alter(monkeypatch, zeroing(broken))
    with pytest.raises(DeviceError, match="failed the known-answer test"):
        check_miniature(*miniature, cuda_stand_in.DEVICE, frozenset())


def test_the_sums_that_are_made_at_build_time_are_exact_in_any_order():
    first, second = _rounded(np.random.RandomState(0).uniform(0.5, 1, (2, 2048)))
    assert first @ second == np.cumsum(first * second)[-1] == math.fsum(first * second)


@pytest.mark.parametrize(
    ("case", "setting", "value"),
    [
        ("deberta", "relative_attention", False),
        ("deberta", "position_biased_input", True),
        ("deberta", "share_att_key", False),
        ("deberta", "norm_rel_ebd", "none"),
        ("deberta", "pos_att_type", ["c2p"]),
        ("deberta", "position_buckets", -1),
        ("deberta", "max_relative_positions", 3),
        ("deberta", "conv_kernel_size", 3),
        ("deberta", "pooler_hidden_act", "tanh"),
        ("modernbert", "hidden_activation", "silu"),
        ("modernbert", "classifier_activation", "silu"),
        ("modernbert", "layer_types", ["full_attention"]),
        ("modernbert", "rope_scaling", {"rope_type": "yarn", "factor": 4.0}),
        ("modernbert", "rope_parameters", {"full_attention": {"rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_a_setting_that_changes_the_arithmetic_is_refused_by_name(tmp_path, case, setting, value):
    with pytest.raises(ModelError, match=setting):
        outputs(WRITERS[case](tmp_path, **{setting: value}))
