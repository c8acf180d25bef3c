"""Tiny models that answer only their own questions."""

import json
import shutil

import pytest

from nimble_worker.cli.main import app
from tests.tiny_encoders import write_encoder
from tests.tiny_vits import write_tiny_vit

MANY_LABELS = [f"label {number}" for number in range(1000)]
TICKETS = [
    *((f"my card was charged twice {n}", "billing", "yes") for n in range(12)),
    *((f"where is my parcel, it never came {n}", "shipping", "no") for n in range(12)),
]
STRANGE = "?!#%&*+=<>@^~|"


@pytest.fixture(scope="session")
def many_labels(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("models") / "many", labels=MANY_LABELS)


@pytest.fixture(scope="session")
def image_classifier(tmp_path_factory):
    return write_tiny_vit(tmp_path_factory.mktemp("models") / "garments", "vit-classifier")


@pytest.fixture(scope="session")
def bare_encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("models") / "bare")


@pytest.fixture(scope="session")
def routing(bare_encoder):
    """A trained task, beside the file of its rows, tickets.csv."""
    rows, task = bare_encoder.with_name("tickets.csv"), bare_encoder.with_name("routing")
    rows.write_text("text,team,refund\n" + "".join('"{}",{},{}\n'.format(*row) for row in TICKETS))
    flags = f"--label-column team --label-column refund --model {bare_encoder} --output {task} --json"
    run_command("train", rows, *flags.split())
    return task


MOOD = {
    "angry": {"type": "noul", "instructions": "Is the writer angry?", "threshold": 0.5},
    "tone": {"type": "choice", "instructions": "What is the tone?", "criteria": ["calm", "upset"]},
}


def run_command(*arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nimble_worker.cli.logs.configure_logging", lambda level: None)
        assert not app([*map(str, arguments)], standalone_mode=False)


@pytest.fixture(scope="session")
def catalogue(routing, bare_encoder, tiny_llama):
    """`routing` and `refunds` are trained on one encoder, and `mood` is packed on a decoder."""
    folder, questions = routing.with_name("catalogue"), routing.with_name("mood.json")
    shutil.copytree(routing, folder / "routing")
    questions.write_text(json.dumps(MOOD))
    rows = routing.with_name("tickets.csv")
    run_command(
        "train", rows, "--label-column", "refund", "--model", bare_encoder, "-o", folder / "refunds", "--json"
    )
    run_command("pack", "-q", questions, "--model", tiny_llama, "-o", folder / "mood")
    return folder
