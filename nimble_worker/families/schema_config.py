"""`schema_config.json`, in which a model trained by Nimble's recipe states its prompt and its attention."""

import re
from pathlib import PurePath

from nimble_worker.checkpoints.files import read_json_object, sha256_of
from nimble_worker.checkpoints.sources import FolderSource, Source
from nimble_worker.core.errors import ModelError
from nimble_worker.prompts.nimble import Contract, nimble_contract

SCHEMA_CONFIG = "schema_config.json"

# The hash of parallel_schema.py, its author's prompt code, which the published v1, v2 and v3 all pin.
_PROMPT_CODE = "a0a0f94d0f65e972bc20d088678ad3d595ff1c42b9c0d78f96034526303f63fc"
# v3's schema_config.json does not tell it from v2, so its name does, or the ends of its adapter's hash.
_V3_NAME = re.compile(r"nimble-9b-v3(?![.\d])", re.IGNORECASE)
_V3_HASH = re.compile(r"070d80ac\w+6bc4")
_V3_CHANGES = {"mapping": "decision-index", "max_prompt_tokens": 32_768}


def stated_contract(source: Source) -> Contract | None:
    """None if the source states none. A contract that we do not implement is refused."""
    name = PurePath(source.label).name
    # Offline, an uncached file counts as absent, which for a Nimble would mean guessing its contract.
    path = source.find(SCHEMA_CONFIG, required="nimble" in name.lower())
    if path:
        stated = read_json_object(path)
        if not (stated.get("task") or stated.get("prompt_code_sha256")):
            raise ModelError(
                f"{source.label}: {SCHEMA_CONFIG} names no task or prompt code, so its contract is unknown"
            )
        for key, known in _known_values().items():
            if stated.get(key) not in (None, *known):
                raise ModelError(
                    f"{source.label}: {SCHEMA_CONFIG} sets {key} to {ascii(stated[key])[:80]}, "
                    "which this release does not implement; it runs the contracts of Nimble v1 to v3"
                )
    if _V3_NAME.search(name) or (path and _has_v3_adapter(source)):
        return nimble_contract().model_copy(update=_V3_CHANGES)
    return nimble_contract() if path else None


def _known_values() -> dict[str, list[object]]:
    """The file's other keys record how the model was trained."""
    contract = nimble_contract()
    letter, short = (t.pre.partition("\n")[2].partition("<|im_end|>")[0] for _, t in contract.templates)
    return {
        "prefix_attention": ["causal"],
        "task": ["schema_candidate_classification_v1", "schema_candidate_classification_v2"],
        "prompt_code_sha256": [_PROMPT_CODE],
        "system_prompt": [letter],
        "wide_system_prompt": [short],
        "candidate_encoding": ["uppercase_single_token_v1"],
        "candidate_codes": [contract.codes.strings],
    }


def _has_v3_adapter(source: Source) -> bool:
    adapter = source.find("adapter_model.safetensors") if isinstance(source, FolderSource) else None
    return bool(adapter and _V3_HASH.fullmatch(sha256_of(adapter)))
