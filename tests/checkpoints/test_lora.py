import pytest

from nimble_worker.checkpoints.lora import check_adapter
from nimble_worker.core.errors import ModelError

# Every key that peft 0.22 saves, as it saves them for a plain LoRA.
UNSET = """
    alora_invocation_tokens arrow_config astra_config auto_mapping corda_config eva_config exclude_modules
    kasa_config layer_replication layers_pattern layers_to_transform lora_ga_config megatron_config
    modules_to_save monteclora_config revision target_parameters trainable_token_indices use_bdlora
    velora_config
"""
SWITCHED_OFF = "ensure_weight_tying fan_in_fan_out lora_bias use_dora use_qalora use_rslora"
PLAIN = {
    **dict.fromkeys(UNSET.split()),
    **dict.fromkeys(SWITCHED_OFF.split(), False),
    "alpha_pattern": {},
    "base_model_name_or_path": "Qwen/Qwen3.5-9B",
    "bias": "none",
    "inference_mode": True,
    "init_lora_weights": True,
    "loftq_config": {},
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "megatron_core": "megatron.core",
    "peft_type": "LORA",
    "peft_version": "0.22.0",
    "qalora_group_size": 16,
    "r": 16,
    "rank_pattern": {},
    "target_modules": ["q_proj"],
    "task_type": "CAUSAL_LM",
}


@pytest.mark.parametrize(
    "changes",
    [
        *({"init_lora_weights": i} for i in (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")),
        {"use_rslora": True, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"q_proj": 4}},
        {"astra_config": {"cache_file": "x"}},  # stays behind when peft converts an adapter to plain LoRA
        {"from_a_later_peft": None, "use_later": False, "later_config": {}},
    ],
    ids=str,
)
def test_an_adapter_that_only_adds_its_factors_is_accepted(changes):
    check_adapter(PLAIN | changes)


@pytest.mark.parametrize(
    "method", ["astra", "pissa", "pissa_niter_4", "OLoRA", "corda", "loftq", "lora_ga", "from_a_later_peft"]
)
def test_an_initialisation_not_known_to_leave_the_base_alone_is_refused(method):
    with pytest.raises(ModelError, match=f"init_lora_weights={method};"):
        check_adapter(PLAIN | {"init_lora_weights": method})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, True) for key in ("use_dora", "use_qalora", "fan_in_fan_out", "lora_bias")),
        ("ensure_weight_tying", True),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("alora_invocation_tokens", [7]),
        ("target_parameters", ["experts.down_proj"]),
        ("kasa_config", {"beta": 0.1}),
        ("arrow_config", {"top_k": 3}),
        ("use_bdlora", {"nblocks": 2}),
        ("from_a_later_peft", 0.5),
    ],
)
def test_any_other_setting_in_use_is_refused_by_name(key, value):
    with pytest.raises(ModelError, match=f"uses {key}="):
        check_adapter(PLAIN | {key: value})


def test_another_kind_of_adapter_is_refused():
    with pytest.raises(ModelError, match="of type IA3"):
        check_adapter({"peft_type": "IA3", "feedforward_modules": ["down_proj"]})
