"""Whose turn it is to unload a model for its successor, so that the fleet is never empty.

Agents cannot talk to each other, but each can read the others' statuses from the balancer. So
each shows what it is about to do in its status's one free text, and they follow the one-bit
mutual exclusion of Burns and Lamport: claim, see the claim listed, and only then look for rivals.
Of two that claim at once, at least one sees the other, and the higher id gives way.

No I/O and no clock.
"""

import math
from collections.abc import Sequence
from typing import Protocol

from nimble_worker.agent.timing import Timing

WAITING = "waiting to swap: "
SWAPPING = "swapping: "
# One at a time, a large fleet would take hours.
_AGENTS_FOR_EACH_SWAP = 4


class Peer(Protocol):
    """An entry of /api/v1/agents."""

    @property
    def id(self) -> str: ...
    @property
    def slots_total(self) -> int: ...
    @property
    def state_application_status(self) -> str: ...
    @property
    def download_filename(self) -> str | None: ...
    @property
    def download_current(self) -> int: ...
    @property
    def download_total(self) -> int: ...


class Turn:
    """One wait for a turn. Show `label` after each `see`. `jitter` is from 0 to 1."""

    def __init__(self, timing: Timing, jitter: float, now: float) -> None:
        self._timing = timing
        self._started_at = now
        # Never so short that one failed request would do.
        self._blind_timeout = timing.swap_jitter * (0.1 + 0.9 * jitter)
        self._blind_since = math.inf
        self._own_id: str | None = None
        self._claims = self._claim_was_listed = False
        self._last_changes: dict[str, tuple[object, float]] = {}
        self.is_blind = False

    def label(self, now: float) -> str:
        """It counts the seconds, by which the others know that this agent is not frozen."""
        waited = f"{now - self._started_at:.0f} s"
        return f"{SWAPPING}next, after {waited}" if self._claims else WAITING + waited

    def see(self, agents: Sequence[Peer], own_id: str | None, now: float) -> bool:
        """Whether to go. `agents` is empty if unreadable; `own_id` is None while the list may be short."""
        if own_id is None or own_id != self._own_id:
            self._own_id, self._blind_since = own_id, math.inf
            self._claims = self._claim_was_listed = False
        if own_id is None:
            return False
        if not any(agent.id == own_id and _claims(agent) == self._claims for agent in agents):
            self._blind_since = min(self._blind_since, now)
            self.is_blind = now - self._blind_since >= self._blind_timeout
            return self.is_blind
        self._blind_since = math.inf
        peers = [agent for agent in agents if agent.id != own_id and self._is_alive(agent, now)]
        return self._decide(peers, own_id)

    def _decide(self, peers: Sequence[Peer], own_id: str) -> bool:
        rivals = [peer for peer in peers if _claims(peer)]
        staying = [peer for peer in peers if peer.slots_total and not _claims(peer)]
        at_once = max(1, (1 + len(rivals) + len(staying)) // _AGENTS_FOR_EACH_SWAP)
        ahead = [peer for peer in peers if _is_ahead(peer, own_id)]
        # The last one that serves waits for one that is about to.
        is_needed = not staying and any(map(_is_coming, peers))
        if len(ahead) >= at_once or is_needed:
            self._claims = self._claim_was_listed = False
            return False
        # The list is not read in one instant: the one that first shows the claim may miss a rival's.
        may_go = self._claim_was_listed and len(rivals) < at_once
        self._claims, self._claim_was_listed = True, self._claims
        return may_go

    def _is_alive(self, peer: Peer, now: float) -> bool:
        """Paddler lists a frozen agent for ever, so one whose entry should be changing is timed."""
        # Without a total, `download_current` flips for another reason; so does a retried download.
        is_moving = peer.download_total and peer.state_application_status == "Fresh"
        shown = (
            bool(peer.slots_total),
            peer.download_filename if _claims(peer) or _waits(peer) or is_moving else None,
            peer.download_current if is_moving else 0,
        )
        earlier, since = self._last_changes.get(peer.id, (None, now))
        since = since if shown == earlier else now
        self._last_changes[peer.id] = shown, since
        if not peer.slots_total:
            return now - since < self._timing.turn_timeout
        return now - since < self._timing.silence or not (_claims(peer) or _waits(peer))


def _claims(agent: Peer) -> bool:
    return (agent.download_filename or "").startswith(SWAPPING)


def _waits(agent: Peer) -> bool:
    return (agent.download_filename or "").startswith(WAITING)


def _is_ahead(peer: Peer, own_id: str) -> bool:
    if not peer.slots_total:
        return _claims(peer)
    return peer.id < own_id and (_claims(peer) or _waits(peer))


def _is_coming(peer: Peer) -> bool:
    return not peer.slots_total and peer.state_application_status in ("Fresh", "AttemptedAndRetrying")
