"""Tiny decoders with chat templates of their own. scripts/chat_reference.py records each of `WRITERS`."""

import json
import string
from pathlib import Path

from safetensors.numpy import load_file

from tests import tiny_models
from tests.reference_jobs import JOBS, TICKET
from tests.support import largest_gap, logits_of

FIXTURE = Path(__file__).parent / "fixtures" / "chat_reference.json"
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_JOBS = {"ticket": TICKET, "long state": JOBS["long state"]}

HEADERS = (
    "{{ bos_token }}{% for turn in messages %}<|start_header_id|>{{ turn.role }}<|end_header_id|>\n\n"
    "{{ turn.content | trim }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
BRACKETS = "{{ bos_token }}[INST] {{ messages[0].content }} {{ messages[1].content }} [/INST]"
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NO_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"

QWEN2_CONFIG = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": tiny_models.VOCABULARY,
    "hidden_size": tiny_models.HIDDEN,
    "intermediate_size": tiny_models.INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "tie_word_embeddings": True,
    # Shorter than the prompts, and without effect while it is switched off.
    "sliding_window": 32,
    "max_window_layers": 1,
    "use_sliding_window": False,
}
# It leaves head_dim to its default, which is not hidden_size / num_attention_heads.
QWEN3_CONFIG = QWEN2_CONFIG | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "tie_word_embeddings": False,
}


def add_template(folder, template, **tokens):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def write_with_headers(folder):
    """Llama 3's kind of prompt."""
    controls = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    tiny_models.write_llama(folder)
    (folder / "tokenizer.json").write_text(json.dumps(tiny_models.byte_tokenizer(controls=controls)))
    return add_template(folder, HEADERS, bos_token=controls[0], eos_token=controls[-1])


def write_with_brackets(folder):
    """Llama 2's kind: SentencePiece joins a space to the next word, and the markers are plain text."""
    controls, letters = ["<unk>", "<s>", "</s>"], string.printable.replace(" ", "\u2581")
    merges = [["\u2581", letter] for letter in string.ascii_letters + "["]
    vocabulary = {token: index for index, token in enumerate([*controls, *letters, *map("".join, merges)])}
    tokenizer = tiny_models.byte_tokenizer(controls=controls) | {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "unk_token": "<unk>"},
        "pre_tokenizer": {
            "type": "Metaspace",
            "replacement": "\u2581",
            "prepend_scheme": "first",
            "split": False,
        },
    }
    tiny_models.write_llama(folder)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return add_template(folder, BRACKETS, bos_token={"__type": "AddedToken", "content": "<s>"})


def write_qwen2(folder):
    tensors = load_file(tiny_models.write_llama(folder) / "model.safetensors")
    tensors = {name: values for name, values in tensors.items() if not name.endswith("o_proj.bias")}
    tiny_models.write_checkpoint(folder, QWEN2_CONFIG, tiny_models.byte_tokenizer(), tensors, shards=1)
    return add_template(folder, CHATML, bos_token=None, eos_token="<|im_end|>")


def write_qwen3(folder):
    tensors = load_file(tiny_models.write_llama(folder) / "model.safetensors")
    tensors = {name: values for name, values in tensors.items() if not name.endswith(".bias")}
    tensors["lm_head.weight"] = tiny_models.noise("head", tiny_models.VOCABULARY, 64, deviation=0.2)
    for at in ("model.layers.0.self_attn", "model.layers.1.self_attn"):
        for part, shape in {"q": (512, 64), "k": (256, 64), "v": (256, 64), "o": (64, 512)}.items():
            tensors[f"{at}.{part}_proj.weight"] = tiny_models.noise(at + part, *shape)
        for part in "qk":
            tensors[f"{at}.{part}_norm.weight"] = tiny_models.noise(at + part, 128, mean=1.0, deviation=0.3)
    tiny_models.write_checkpoint(folder, QWEN3_CONFIG, tiny_models.byte_tokenizer(), tensors, shards=1)
    return add_template(folder, CHATML + NO_THINKING, bos_token=None, eos_token="<|im_end|>")


WRITERS = {
    "headers": write_with_headers,
    "brackets": write_with_brackets,
    "qwen2": write_qwen2,
    "qwen3": write_qwen3,
}


def recorded(case):
    return json.loads(FIXTURE.read_text())[case]


def gap_to_transformers(classifier, case):
    expected = recorded(case)["logits"]
    return max(largest_gap(logits_of(classifier, job), expected[name]) for name, job in CHAT_JOBS.items())
