"""How Paddler's releases differ, as far as an agent must care."""

import re
from dataclasses import dataclass
from typing import Literal

from nimble_worker.paddler.parameters import (
    CommonParameters,
    InferenceParameters,
    InferenceParametersV4,
    InferenceParametersV31,
)


class ProtocolError(Exception):
    """The peer is not a Paddler balancer that this agent can talk to."""


@dataclass(frozen=True)
class Dialect:
    name: str
    # Decides the shapes of statuses, tokens and `Done`.
    major: Literal[3, 4]
    parameters: type[CommonParameters]
    # 3.x applies only the first changed field of a status, out of seven.
    status_copies: int = 1
    # 3.0.0 never frees a slot by itself: it takes the count from each status.
    counts_slots_from_status: bool = False
    # 3.1 frees the slot, but wakes queued requests only when a status changes something.
    queue_needs_waking: bool = False


V3_0 = Dialect("3.0", 3, InferenceParameters, status_copies=7, counts_slots_from_status=True)
V3_1 = Dialect("3.1", 3, InferenceParametersV31, status_copies=7, queue_needs_waking=True)
V4 = Dialect("4", 4, InferenceParametersV4)


def dialect_of(version: str) -> Dialect:
    """Choose by the balancer's `Version` frame; an unknown minor release gets its major's latest."""
    release = re.match(r"([34])\.(\d+)\.\d", version)
    if release is None:
        raise ProtocolError(f"the balancer is Paddler {version[:20]!r}; this agent speaks 3.0.0 to 4.1")
    if release[1] == "4":
        return V4
    return V3_0 if release[2] == "0" else V3_1
