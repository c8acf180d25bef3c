"""Holds encoders to transformers and sentence-transformers in fp32, which tokenize for themselves.

`fixtures` records the tiny checkpoints' references for the tests. `compare [NAME ...]` checks real
weights, and that each text has the same bits alone and packed. A case in CASES is a function that
yields what it checked and the largest gap.
"""

import json
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer

from nimble_worker.checkpoints.files import ignore_progress
from nimble_worker.core.job import Job
from nimble_worker.core.settings import model_settings
from nimble_worker.engine.devices import choose_device
from nimble_worker.engine.lanes import Engine
from nimble_worker.prompts.plan import Plan
from nimble_worker.store.resolve import open_model
from scripts import entailment_reference
from scripts.vit_reference import image_case
from tests import tiny_deberta_modernbert, tiny_encoders, tiny_entailment

TOLERANCE = 1e-3
_ZERO_SHOT = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0"
TEXTS = (
    "I was charged twice for one order.",
    "What a wonderful, warm and funny film!",
    "Meine Karte ist nie angekommen. 我的卡还没到。Café déjà vu, naïve 🙂",
    "ok",
    "The export failed again,\n\tso  please look at it before Friday. " * 7,
)


def is_classifier(name):
    return transformers.AutoConfig.from_pretrained(name).architectures[0].endswith("Classification")


@torch.inference_mode()
def reference(name, texts):
    """A classifier's logits, or unit vectors."""
    if not is_classifier(name):
        return SentenceTransformer(name, device="cpu").encode(list(texts), normalize_embeddings=True)
    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    if loading["missing_keys"]:
        raise ValueError(f"transformers does not read {name} as it is stored: {loading}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return np.array([model(**tokenizer(text, return_tensors="pt")).logits[0].numpy() for text in texts])


def text_case(name, texts=TEXTS, **settings):
    for precision in ("fp32", "w8a8"):
        model = open_model(
            model_settings(model=name, precision=precision, **settings), "cpu", ignore_progress
        )
        plans = [model.layout.plan(Job(text, ())) for text in texts]
        trees = [tree for plan in plans for tree in plan.trees]
        with closing(Engine(model.spec, choose_device("cpu"), threads=1)) as engine:
            alone = np.array([engine.run(plan)[0] for plan in plans])
        with closing(Engine(model.spec, choose_device("cpu"), threads=3)) as engine:
            packed = np.array(engine.run(Plan((*trees[3::-1], *trees, *trees[:4] * 2))))[4 : 4 + len(trees)]
        yield f"{precision}, packed on 3 threads", 0.0 if packed.tobytes() == alone.tobytes() else np.inf
        if precision == "fp32":
            found = alone[:, 0]
            if not model.layout.questions:
                found = found / np.linalg.norm(found, axis=1, keepdims=True)
            yield "fp32, against the reference", np.abs(found - reference(name, texts)).max()


CASES = {
    name: partial(text_case, name)
    for name in (
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    )
}
CASES |= {
    name: partial(image_case, name) for name in ("facebook/dinov2-small", "google/vit-base-patch16-224")
}
# Some 400 tokens: beyond ModernBERT's local window, and the distances that DeBERTa tells apart.
_LONG = (*TEXTS, " ".join(f"Order {n} of {n % 7} lamps came {n * n % 11} days late." for n in range(40)))
CASES |= {
    "deberta-zeroshot": partial(entailment_reference.entailment_case, _ZERO_SHOT),
    _ZERO_SHOT: partial(text_case, _ZERO_SHOT, _LONG, layout="classes"),
    "answerdotai/ModernBERT-base": partial(text_case, "answerdotai/ModernBERT-base", _LONG),
}


def compare(*names):
    """A name that is not in CASES is taken for a text encoder."""
    worst = 0.0
    for name in names or CASES:
        for checked, gap in CASES.get(name, partial(text_case, name))():
            print(f"{name}: {checked}: {gap:.1e}", flush=True)
            worst = np.maximum(worst, gap)
    sys.exit(0 if worst <= TOLERANCE else f"a gap is over {TOLERANCE}")


def fixtures():
    for tiny in (tiny_encoders, tiny_deberta_modernbert):
        record(tiny, partial(reference, texts=tiny_encoders.TEXTS))
    record(tiny_entailment, entailment_reference.reference)


def record(tiny, compute):
    recorded = {"made with": {module.__name__: module.__version__ for module in (torch, transformers)}}
    with tempfile.TemporaryDirectory() as scratch:
        for case, write in tiny.WRITERS.items():
            rows = compute(str(write(Path(scratch, case))))
            recorded[case] = rows.astype(float).round(6).tolist()
    lines = ",\n".join(f"{json.dumps(case)}: {json.dumps(value)}" for case, value in recorded.items())
    tiny.FIXTURE.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    {"fixtures": fixtures, "compare": compare}[sys.argv[1]](*sys.argv[2:])
