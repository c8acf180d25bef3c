"""Each of these configs has weights that would load, and transformers computes something else with it."""

import pytest

from nimble_worker import ModelError
from nimble_worker.families.registry import family_from
from tests.tiny_models import LLAMA_CONFIG, QWEN_CONFIG, T5_CONFIG

QWEN_TEXT = QWEN_CONFIG["text_config"]


@pytest.mark.parametrize(
    ("config", "change", "named"),
    [
        (
            LLAMA_CONFIG,
            {"architectures": ["LlamaForSequenceClassification"]},
            "LlamaForSequenceClassification",
        ),
        (LLAMA_CONFIG, {"is_causal": False}, "is_causal"),
        (LLAMA_CONFIG, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (LLAMA_CONFIG, {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        (LLAMA_CONFIG, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA_CONFIG, {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type"),
        (LLAMA_CONFIG, {"rope_scaling": {"rope_type": "linear", "attention_factor": 2}}, "attention_factor"),
        (QWEN_TEXT, {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_type"),
        (QWEN_TEXT, {"attn_output_gate": False}, "attn_output_gate"),
        (QWEN_TEXT, {"output_gate_type": "sigmoid"}, "output_gate_type"),
        (QWEN_TEXT, {"layer_types": ["conv"] * 4}, "conv"),
        (T5_CONFIG, {"architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
        (T5_CONFIG, {"feed_forward_proj": "gated-silu"}, "feed_forward_proj"),
        (T5_CONFIG, {"dense_act_fn": "gelu_new"}, "dense_act_fn"),
        (T5_CONFIG, {"feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu"}, "dense_act_fn"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_changes_the_arithmetic_is_refused_by_name(config, change, named):
    family_from(config)
    with pytest.raises(ModelError, match=rf"config\.json.*{named}"):
        family_from(config | change)
