"""The built-in models: where their files are, at which revision, and with which hashes."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from pydantic import BaseModel

from nimble_worker.core.settings import Precision

DEFAULT_MODEL = "flan-t5-base"


class Pin(BaseModel):
    repository: str
    revision: str
    sha256: dict[str, str] = {}
    probable_sha256: dict[str, str] = {}


class Card(BaseModel):
    name: str
    temperature: float
    # What `auto` means on a CPU, where it was measured to decide as fp32 does.
    cpu_precision: Precision | None = None
    # False where an earlier release ran the repository without a card: its name keeps that meaning.
    claims_repository: bool = True
    weights: Pin
    adapter: Pin | None = None
    config: dict[str, Any]

    @property
    def home(self) -> Pin:
        """The repository by which people know the model."""
        return self.adapter or self.weights


@cache
def cards() -> tuple[Card, ...]:
    paths = sorted(files(__package__).joinpath("card_data").iterdir(), key=lambda path: path.name)
    return tuple(Card.model_validate(tomllib.loads(path.read_text(encoding="utf-8"))) for path in paths)


def find_card(model: str) -> Card | None:
    wanted = model.lower()
    for card in cards():
        if wanted == card.name or (card.claims_repository and wanted == card.home.repository.lower()):
            return card
    return None
