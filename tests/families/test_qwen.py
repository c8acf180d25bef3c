"""Qwen2 and dense Qwen3. The expected tokens and logits are transformers'; see scripts/chat_reference.py."""

import pytest

from nimble_worker import Classifier, ModelError
from nimble_worker.core.job import job_from
from nimble_worker.core.settings import model_settings
from nimble_worker.families.registry import family_from
from nimble_worker.store.resolve import open_layout
from tests.chat_models import QWEN2_CONFIG, QWEN3_CONFIG, WRITERS, gap_to_transformers, recorded
from tests.engine import cuda_stand_in
from tests.reference_jobs import TICKET


@pytest.fixture(scope="module", params=["qwen2", "qwen3"])
def folder(request, tmp_path_factory):
    return WRITERS[request.param](tmp_path_factory.mktemp("qwen") / request.param)


def test_the_default_prompt_is_the_checkpoint_s_own_template(folder):
    prompts = open_layout(model_settings(model=str(folder))).prompts(job_from(TICKET))
    assert [list(tokens) for _, tokens in prompts] == recorded(folder.name)["tokens"]


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.05), ("int8", 0.3), ("w8a8", 0.4)]
)
def test_the_logits_are_those_of_transformers(folder, precision, tolerance):
    with Classifier(folder, precision=precision) as classifier:
        assert gap_to_transformers(classifier, folder.name) < tolerance


def test_the_cuda_graph_passes_its_known_answer_test_and_gives_those_logits(folder, monkeypatch):
    cuda_stand_in.install(monkeypatch)
    with Classifier(folder, device="cuda") as classifier:
        assert gap_to_transformers(classifier, folder.name) < 0.1


def test_a_fine_tune_on_nimble_s_prompt_can_have_it(folder):
    with Classifier(folder, layout="nimble") as classifier:
        assert classifier.fingerprint.layout.startswith("nimble-")


@pytest.mark.parametrize("config", [QWEN2_CONFIG, QWEN3_CONFIG], ids=["qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_type"),
        ({"architectures": ["Qwen2ForRewardModel"]}, "Qwen2ForRewardModel"),
        ({"model_type": "qwen3_moe"}, "qwen3_moe"),
    ],
)
def test_a_setting_that_changes_the_arithmetic_is_refused_by_name(config, change, named):
    with pytest.raises(ModelError, match=named):
        family_from(config | change)


def test_the_3b_model_s_wide_mlp_counts_toward_its_precision():
    shape = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
    assert family_from(QWEN2_CONFIG | shape).target("cpu", "auto", ()).precision == "fp16"
