"""A `tokenizer.json`, made safe for users' text."""

import hashlib
import json
import re
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import tokenizers
from pydantic_core import from_json, to_json

from nimble_worker.core.errors import CorruptModelError, ModelNotFoundError, ScoringError
from nimble_worker.prompts.plan import Tokens

Encoder = Callable[[str], Tokens]

# Older files do not name their type. Only Unigram's vocabulary is a list, of scored pieces.
_UNIGRAM_OR_WORDPIECE = re.compile(r'"vocab"\s*:\s*\[|"max_input_chars_per_word"\s*:')
_POST_PROCESSOR = re.compile(r'"post_processor"\s*:\s*(?=\{)')
# The library raises bare Exceptions, and for a panic a BaseException whose class cannot be imported.
_STOPS = (KeyboardInterrupt, SystemExit)


class FileTokenizer:
    def __init__(self, file: Path | bytes) -> None:
        try:
            data = file.read_bytes() if isinstance(file, Path) else file
        except OSError as error:
            raise ModelNotFoundError(f"cannot read the tokenizer {file!s}: {error.strerror}") from error
        self.digest = hashlib.sha256(data).hexdigest()
        self._name = str(file) if isinstance(file, Path) else "the vocabulary"
        self.unknown_id: int | None = None
        self._open_for_templates: Callable[[], Encoder]
        try:
            source = data.decode("utf-8-sig")
            at = _POST_PROCESSOR.search(source)
            self._processor = json.JSONDecoder().raw_decode(source, at.end())[0] if at else {}
            if _UNIGRAM_OR_WORDPIECE.search(source):
                source, self.unknown_id = _without_controls(source)
                self._for_text = _encoders(source)(True)
                # A large vocabulary takes a second and much memory to load, and an encoder has no template.
                self._open_for_templates = lambda: _encoders(data.decode("utf-8-sig"))(False)
            else:
                encoders = _encoders(source)
                self._for_text, self._open_for_templates = encoders(True), lambda: encoders(False)
        except _STOPS:
            raise
        except BaseException as error:
            raise CorruptModelError(f"{self._name} is not a usable tokenizer.json: {error}") from error

    def encode(self, text: str) -> Tokens:
        try:
            return self._for_text(text)
        except _STOPS:
            raise
        except BaseException as error:
            # Not its message, which can quote the text.
            raise ScoringError(
                f"the tokenizer failed on this job's text, with {type(error).__name__}",
                retryable=isinstance(error, MemoryError),
            ) from None

    def encode_template(self, text: str) -> Tokens:
        return self._for_templates(text)

    def frame(self, pair: bool) -> tuple[Tokens, ...]:
        try:
            parts = _frame(self._processor, pair)
        except (LookupError, TypeError, StopIteration):
            parts = ()
        if len(parts) != 2 + pair or not parts[0]:
            raise CorruptModelError(f"{self._name} has no post_processor that puts a control token first")
        return parts

    @cached_property
    def _for_templates(self) -> Encoder:
        return self._open_for_templates()


def _encoders(source: str) -> Callable[[bool], Encoder]:
    """An encoder, with control tokens as text or not. It never pads or cuts, whatever the file asks."""
    library: Any = tokenizers.Tokenizer
    if hasattr(library, "compile"):
        compiled = library.from_str(source).compile()
        encode = partial(compiled.encode, add_special_tokens=False, padding=None, truncation=None)
        return lambda as_text: lambda text: tuple(encode(text, encode_special_tokens=as_text).ids)

    # Before tokenizers 1.0, which transformers cannot share an environment with, these were settings.
    def variant(as_text: bool) -> Encoder:
        tokenizer = library.from_str(source)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = as_text
        return lambda text: tuple(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    return variant


def _without_controls(source: str) -> tuple[str, int | None]:
    """And the unknown token's id. Unigram and WordPiece hold control tokens as pieces that text can match.

    No piece with a space in it can ever match, since spaces are replaced or split on before the search.
    """
    spec = from_json(source, cache_strings=False)  # twice as fast as `json` on a large vocabulary
    model, controls = spec["model"], [token for token in spec["added_tokens"] if token["special"]]
    hidden = {token["content"]: f" {token['content']}" for token in controls}
    # Renamed and not removed, as the library numbers added tokens in turn.
    for token in controls:
        token["content"] = hidden[token["content"]]
    if unknown := model.get("unk_token"):
        unknown_id, model["unk_token"] = model["vocab"].get(unknown), hidden.get(unknown, unknown)
        model["vocab"] = {hidden.get(piece, piece): number for piece, number in model["vocab"].items()}
    else:
        unknown_id = model.get("unk_id")
        for entry in model["vocab"]:
            entry[0] = hidden.get(entry[0], entry[0])
    return to_json(spec | {"post_processor": None}).decode(), unknown_id


def _frame(processor: dict[str, Any], pair: bool) -> tuple[Tokens, ...]:
    if "processors" in processor:
        return _frame(next(each for each in processor["processors"] if each["type"] != "ByteLevel"), pair)
    if "sep" in processor:
        first, last = (processor["cls"][1],), (processor["sep"][1],)
        between = last * (1 + (processor["type"] == "RobertaProcessing"))
        return (first, between, last) if pair else (first, last)
    parts: list[Tokens] = [()]
    for piece in processor["pair" if pair else "single"]:
        if "Sequence" in piece:
            parts.append(())
        else:
            parts[-1] += tuple(processor["special_tokens"][piece["SpecialToken"]["id"]]["ids"])
    return tuple(parts)
