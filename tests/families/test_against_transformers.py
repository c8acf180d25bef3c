"""The expected logits are those of transformers and peft in fp32; see scripts/reference.py."""

import numpy as np
import pytest

from nimble_worker import Classifier
from nimble_worker.graph.builder import GraphBuilder
from tests import tiny_models
from tests.reference_jobs import JOBS, PRETRAINED_JOBS, TICKET
from tests.support import REFERENCE, largest_gap, logits_of


@pytest.fixture(scope="module")
def tiny(tiny_llama, tiny_qwen, tiny_adapter, tiny_t5):
    return {
        "tiny-llama": {"model": tiny_llama},
        "tiny-qwen": {"model": tiny_qwen},
        "tiny-qwen+lora": {"model": tiny_qwen, "adapter": tiny_adapter},
        "tiny-t5": {"model": tiny_t5},
    }


@pytest.mark.parametrize("case", ["tiny-llama", "tiny-qwen", "tiny-qwen+lora", "tiny-t5"])
def test_a_tiny_checkpoint_gives_the_logits_of_transformers(tiny, case):
    with Classifier(**tiny[case], device="cpu") as classifier:
        for name, expected in REFERENCE[case].items():
            assert largest_gap(logits_of(classifier, JOBS[name]), expected) < 1e-3, name


@pytest.mark.parametrize("job", PRETRAINED_JOBS)
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "flan-t5-base"])
def test_a_pretrained_model_gives_the_logits_of_transformers(real_model, model, job):
    assert largest_gap(logits_of(real_model(model, "fp32"), JOBS[job]), REFERENCE[model][job]) < 1e-3


@pytest.mark.parametrize("job", PRETRAINED_JOBS)
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "flan-t5-base"])
def test_a_pretrained_model_in_w8a8_gives_nearly_the_probabilities_of_transformers(real_model, model, job):
    def probabilities(logits):
        return {key: np.exp(row - np.logaddexp.reduce(row)) for key, row in logits.items()}

    found = logits_of(real_model(model, "auto" if model == "flan-t5-base" else "w8a8"), JOBS[job])
    assert largest_gap(probabilities(found), probabilities(REFERENCE[model][job])) < 0.15


def test_a_nearly_silent_head_is_not_amplified(tmp_path):
    with Classifier(tiny_models.write_qwen(tmp_path, key_loudness=1e-3), device="cpu") as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["quiet-qwen"]["ticket"]) < 1e-3


def test_an_adapter_is_scaled_as_peft_scales_it(tiny_qwen, tmp_path):
    options = {"use_rslora": True, "alpha_pattern": {"down_proj": 2, "layers.0.mlp.up_proj": 16}}
    adapter = tiny_models.write_qwen_adapter(tmp_path / "lora", **options)
    with Classifier(tiny_qwen, adapter=adapter, device="cpu") as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-qwen+rslora"]["ticket"]) < 1e-3


@pytest.mark.parametrize("case", ["tiny-llama", "tiny-qwen+lora", "tiny-t5"])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.05), ("int8", 0.3), ("w8a8", 0.4)])
def test_a_smaller_precision_stays_near_fp32(tiny, case, precision, tolerance):
    with Classifier(**tiny[case], device="cpu", precision=precision) as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE[case]["ticket"]) < tolerance
        assert classifier.fingerprint.precision == precision


def test_the_tiny_checkpoint_would_show_a_dropped_recurrent_state(tiny, tmp_path, monkeypatch):
    add_node = GraphBuilder.ops

    def forgetting(graph, count, kind, *inputs, **attributes):
        if kind == "ms.GatedDeltaNet" and "branch_offsets" in inputs:
            emptied = graph.op("Mul", inputs[6], graph.constant(np.zeros(1)))
            inputs = (*inputs[:6], emptied, *inputs[7:])
        return add_node(graph, count, kind, *inputs, **attributes)

    monkeypatch.setattr(GraphBuilder, "ops", forgetting)
    with Classifier(**tiny["tiny-qwen+lora"], device="cpu", cache_dir=tmp_path) as classifier:
        assert largest_gap(logits_of(classifier, TICKET), REFERENCE["tiny-qwen+lora"]["ticket"]) > 0.1
