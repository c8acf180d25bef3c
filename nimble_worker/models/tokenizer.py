"""A `tokenizer.json`, made safe for users' text."""

import hashlib
import json
from pathlib import Path
from typing import Any

import tokenizers

from nimble_worker.decisions.errors import CorruptModelError, ModelNotFoundError
from nimble_worker.layouts.plan import Tokens


class FileTokenizer:
    def __init__(self, path: Path) -> None:
        try:
            data = path.read_bytes()
        except OSError as error:
            raise ModelNotFoundError(f"cannot read the tokenizer {path}: {error.strerror}") from error
        self.digest = hashlib.sha256(data).hexdigest()
        try:
            self._for_templates = self._for_text = tokenizers.Tokenizer.from_str(
                data.decode("utf-8-sig")
            ).compile()
            self.unknown_id: int | None = self._for_text.token_to_id("<unk>")
            if b'"Unigram"' in data and (spec := json.loads(data))["model"]["type"] == "Unigram":
                self._for_text = tokenizers.Tokenizer.from_str(json.dumps(_without_controls(spec))).compile()
        except Exception as error:  # the library raises bare Exceptions
            raise CorruptModelError(f"{path} is not a usable tokenizer.json: {error}") from error

    @property
    def vocabulary_size(self) -> int:
        return self._for_templates.get_vocab_size()

    def encode(self, text: str) -> Tokens:
        return _encoded(self._for_text, text, controls_as_text=True)

    def encode_template(self, text: str) -> Tokens:
        return _encoded(self._for_templates, text, controls_as_text=False)


def _encoded(tokenizer: tokenizers.CompiledTokenizer, text: str, *, controls_as_text: bool) -> Tokens:
    # The file may ask for padding or truncation; None overrides it.
    encoding = tokenizer.encode(
        text, add_special_tokens=False, encode_special_tokens=controls_as_text, padding=None, truncation=None
    )
    return tuple(encoding.ids)


def _without_controls(spec: dict[str, Any]) -> dict[str, Any]:
    """A Unigram vocabulary holds its control tokens as ordinary pieces too, which text can match.

    No piece with a space in it can ever match, since spaces are replaced before the search.
    """
    controls = {token["content"] for token in spec["added_tokens"] if token["special"]}
    vocabulary = [
        [f" {piece}" if piece in controls else piece, score] for piece, score in spec["model"]["vocab"]
    ]
    ordinary = [token for token in spec["added_tokens"] if not token["special"]]
    return {
        **spec,
        "added_tokens": ordinary,
        "post_processor": None,
        "model": {**spec["model"], "vocab": vocabulary},
    }
