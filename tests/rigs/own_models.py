"""Tiny models that answer only their own questions."""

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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nimble_worker.cli.logs.configure_logging", lambda level: None)
        assert not app(["train", str(rows), *flags.split()], standalone_mode=False)
    return task
