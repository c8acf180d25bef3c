"""The confidence under which an answer is marked for review, as a document gives it."""

from collections.abc import Mapping
from typing import Any

from nimble_worker.core.errors import InvalidJobError, Location
from nimble_worker.core.typos import refuse_slip

_OTHER_NAMES = ("confidence_threshold", "review_threshold", "min_confidence")


def threshold_in(document: Mapping[str, Any], at: Location = ()) -> float | None:
    """`document` is a question, or a job, a set or a request whose questions share one."""
    refuse_slip(document, "threshold", _OTHER_NAMES, at)
    threshold = document.get("threshold")
    if threshold is None:
        return None
    at = (*at, "threshold")
    if isinstance(threshold, bool) or not isinstance(threshold, int | float):
        raise InvalidJobError(at, "must be a number from 0 to 1, such as 0.8, without quotes")
    if not 0 <= threshold <= 1:
        hint = f"; for {threshold:g}%, write {threshold / 100:g}" if 1 < threshold <= 100 else ""
        raise InvalidJobError(at, f"must be a number from 0 to 1{hint}")
    return float(threshold)
