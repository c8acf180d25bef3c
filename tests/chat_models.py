"""Tiny decoders with chat templates of their own. scripts/chat_reference.py records each of `WRITERS`."""

import json
import string
from pathlib import Path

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


WRITERS = {"headers": write_with_headers, "brackets": write_with_brackets}


def recorded(case):
    return json.loads(FIXTURE.read_text())[case]


def gap_to_transformers(classifier, case):
    expected = recorded(case)["logits"]
    return max(largest_gap(logits_of(classifier, job), expected[name]) for name, job in CHAT_JOBS.items())
