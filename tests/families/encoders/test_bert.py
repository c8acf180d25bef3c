"""The expected values are transformers' and sentence-transformers'; see scripts/encoder_reference.py."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nimble_worker import Classifier, ModelError, NimbleError
from tests.families.encoders.rig import REFERENCE, outputs
from tests.tiny_encoders import WRITERS, write_encoder


@pytest.mark.parametrize("case", WRITERS)
def test_a_tiny_checkpoint_gives_the_reference_s_values(tmp_path, case):
    assert np.abs(outputs(WRITERS[case](tmp_path)) - REFERENCE[case]).max() < 2e-5


@pytest.mark.parametrize("case", ["mpnet", "bert classifier"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.005), ("int8", 0.05), ("w8a8", 0.1)])
def test_a_smaller_precision_stays_near_fp32(tmp_path, case, precision, tolerance):
    gap = np.abs(outputs(WRITERS[case](tmp_path), precision=precision) - REFERENCE[case]).max()
    assert 2e-5 < gap < tolerance


@pytest.mark.parametrize("prefix", ["", "bert."])
def test_tensors_under_their_old_names_load(tmp_path, prefix):
    def old(name):
        return prefix + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    path = WRITERS["bert"](tmp_path) / "model.safetensors"
    save_file({old(name): tensor for name, tensor in load_file(path).items()}, path)
    assert np.abs(outputs(tmp_path) - REFERENCE["bert"]).max() < 2e-5


@pytest.mark.parametrize(
    "changes",
    [
        {"position_embedding_type": "relative_key"},
        {"is_decoder": True},
        {"hidden_act": "mish"},
        {"num_attention_heads": 5},
        {"pruned_heads": {"0": [1]}},
        {"architectures": ["BertForTokenClassification"]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_setting_that_changes_the_arithmetic_is_refused_by_name(tmp_path, changes):
    with pytest.raises(ModelError, match=next(iter(changes))):
        outputs(write_encoder(tmp_path, **changes))


def test_a_bias_that_is_not_a_number_is_refused_before_w8a8_could_hide_it(tmp_path):
    path, name = write_encoder(tmp_path) / "model.safetensors", "encoder.layer.0.intermediate.dense.bias"
    tensors = load_file(path)
    tensors[name][3] = np.nan
    save_file(tensors, path)
    with pytest.raises(ModelError, match=name):
        outputs(tmp_path, precision="w8a8")


def test_a_bare_encoder_that_is_asked_to_classify_says_to_train(tmp_path):
    with pytest.raises(NimbleError, match="nimble-worker train"), Classifier(write_encoder(tmp_path)) as bare:
        bare.classify("My card never came.", "triage")
