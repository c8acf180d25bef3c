"""Each layout of text on a tiny tokenizer that counts what it is given."""

import json

from nimble_worker.core.job import job_from
from nimble_worker.prompts.chat import ChatLayout, Frame
from nimble_worker.prompts.encoder import Classes, EmbeddingLayout
from nimble_worker.prompts.entailment import EntailmentLayout
from nimble_worker.prompts.labels import LabelsLayout
from nimble_worker.prompts.nimble import NimbleLayout
from nimble_worker.prompts.tokenizer import FileTokenizer
from nimble_worker.prompts.windows import TextFormat, TextReader
from tests.tiny_encoders import wordpiece_tokenizer
from tests.tiny_models import byte_tokenizer, letter_tokenizer

WINDOW = 64
NOUL = {"type": "noul", "instructions": "late?"}
_NLI = Classes(labels=("entailment", "neutral"))
_LAYOUTS = {
    "labels": (letter_tokenizer, LabelsLayout),
    "nimble": (byte_tokenizer, NimbleLayout),
    "chat": (byte_tokenizer, lambda tokenizer: ChatLayout(tokenizer, Frame("<|im_start|>\n", "\n"), 4096)),
    "embedding": (
        wordpiece_tokenizer,
        lambda each: EmbeddingLayout(TextReader(each, TextFormat(window=WINDOW))),
    ),
    "entailment": (wordpiece_tokenizer, lambda tokenizer: EntailmentLayout(tokenizer, WINDOW, _NLI)),
}
NAMES = tuple(_LAYOUTS)
READING_QUESTIONS = ("labels", "nimble", "chat", "entailment")


class CountingTokenizer(FileTokenizer):
    characters = 0

    def encode(self, text):
        self.characters += len(text)
        return super().encode(text)


def layout_named(name):
    spec, build = _LAYOUTS[name]
    tokenizer = CountingTokenizer(json.dumps(spec()).encode())
    return build(tokenizer), tokenizer


def job(state="late", questions=None, **more):
    return job_from({"state": state, "questions": questions or {"q": NOUL}, **more})
