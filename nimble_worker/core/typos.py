"""Unknown keys are ignored, but ignoring a slip for a missing field would change the answer unseen."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from typing import Any

from nimble_worker.core.errors import InvalidJobError, Location

_MOST_KEYS_COMPARED = 16
_LONGEST_KEY_COMPARED = 20


def refuse_slip(body: Mapping[str, Any], field: str, other_names: tuple[str, ...], at: Location) -> None:
    for key in () if field in body else islice(body, _MOST_KEYS_COMPARED):
        if _resembles(key[:_LONGEST_KEY_COMPARED].strip().lower(), (field, *other_names)):
            raise InvalidJobError((*at, key), f"is not a known field; did you mean {field}?")


# Nearly every job has the same few keys, and comparing them costs more than the rest of its check.
@lru_cache(maxsize=256)
def _resembles(key: str, names: tuple[str, ...]) -> bool:
    return bool(get_close_matches(key, names, n=1, cutoff=0.8))
