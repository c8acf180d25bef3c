"""A `tokenizer.json`, made safe for users' text."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tokenizers

from nimble_worker.core.errors import CorruptModelError, ModelNotFoundError
from nimble_worker.prompts.plan import Tokens

Encoder = Callable[[str, bool], Tokens]

# Older files do not name their type. Only Unigram's vocabulary is a list, of scored pieces.
_UNIGRAM_VOCABULARY = re.compile(r'"vocab"\s*:\s*\[')


class FileTokenizer:
    def __init__(self, path: Path) -> None:
        try:
            data = path.read_bytes()
        except OSError as error:
            raise ModelNotFoundError(f"cannot read the tokenizer {path}: {error.strerror}") from error
        self.digest = hashlib.sha256(data).hexdigest()
        try:
            source = data.decode("utf-8-sig")
            self._for_templates = self._for_text = _encoder(source)
            self.unknown_id: int | None = None
            if _UNIGRAM_VOCABULARY.search(source):
                spec = json.loads(source)
                self._for_text = _encoder(json.dumps(_without_controls(spec)))
                self.unknown_id = spec["model"].get("unk_id")
        except Exception as error:  # the library raises bare Exceptions
            raise CorruptModelError(f"{path} is not a usable tokenizer.json: {error}") from error

    def encode(self, text: str) -> Tokens:
        return self._for_text(text, True)

    def encode_template(self, text: str) -> Tokens:
        return self._for_templates(text, False)


def _encoder(source: str) -> Encoder:
    """Encodes a text, with control tokens as text or not, and never pads or cuts whatever the file asks."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(source)
    if hasattr(tokenizer, "compile"):
        compiled = tokenizer.compile()
        return lambda text, as_text: tuple(
            compiled.encode(
                text, add_special_tokens=False, encode_special_tokens=as_text, padding=None, truncation=None
            ).ids
        )
    # Before tokenizers 1.0, which transformers cannot share an environment with, these were settings.
    variants = {False: tokenizer, True: tokenizers.Tokenizer.from_str(source)}
    for as_text, variant in variants.items():
        variant.no_padding()
        variant.no_truncation()
        variant.encode_special_tokens = as_text
    return lambda text, as_text: tuple(
        variants[as_text].encode_batch_fast([text], add_special_tokens=False)[0].ids
    )


def _without_controls(spec: dict[str, Any]) -> dict[str, Any]:
    """A Unigram vocabulary holds its control tokens as ordinary pieces too, which text can match.

    No piece with a space in it can ever match, since spaces are replaced before the search.
    """
    controls = {token["content"] for token in spec["added_tokens"] if token["special"]}
    pieces = [[f" {piece}" if piece in controls else piece, score] for piece, score in spec["model"]["vocab"]]
    ordinary = [token for token in spec["added_tokens"] if not token["special"]]
    return {
        **spec,
        "added_tokens": ordinary,
        "post_processor": None,
        "model": {**spec["model"], "vocab": pieces},
    }
