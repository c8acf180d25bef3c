"""Tiny NLI checkpoints, and a job that is short enough for their windows at a token a letter."""

from functools import partial

from safetensors.numpy import load_file, save_file

from tests.tiny_deberta_modernbert import write_deberta
from tests.tiny_encoders import FIXTURE, table, write_encoder

FIXTURE = FIXTURE.with_name("entailment_reference.json")

JOB = {
    "state": "It is late.",
    "questions": {
        "is_late": {"type": "noul"},
        "lost": {"type": "noul", "criteria": {"true": "It is lost.", "false": "It came."}},
        "team": {"type": "choice", "instructions": "Who?", "criteria": {"my_card": None, "post": "A parcel"}},
        "heat": {"type": "score", "instructions": "When?", "criteria": ["later", "now"]},
    },
    "logits": True,
}
HYPOTHESES = [
    'The answer to "is late" is: no',
    'The answer to "is late" is: yes',
    "It came.",
    "It is lost.",
    'The answer to "Who?" is: my card',
    'The answer to "Who?" is: post: A parcel',
    'The answer to "When?" is: later',
    'The answer to "When?" is: now',
]


def _write_roberta_with_an_unused_type(folder):
    write_encoder(folder, "roberta", ("CONTRADICTION", "NEUTRAL", "ENTAILMENT"), type_vocab_size=2)
    (path,) = folder.glob("*.safetensors")
    save_file(load_file(path) | table("roberta.embeddings.token_type_embeddings", 2), path)
    return folder


WRITERS = {
    "bert": partial(write_encoder, labels=("contradiction", "entailment", "neutral")),
    "roberta": _write_roberta_with_an_unused_type,
    "deberta": partial(write_deberta, labels=("entailment", "not_entailment")),
}
