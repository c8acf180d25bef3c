"""The agent's timers, in seconds, and its retry delays."""

from dataclasses import dataclass

from nimble_worker.core.backoff import backoff
from nimble_worker.worker.watchdog import WatchdogTiming


@dataclass(frozen=True)
class Timing(WatchdogTiming):
    # From a job's arrival to its reply, waiting included. Keep-alives defeat Paddler's only
    # timeout, so without this one a client could wait for ever.
    job_deadline: float = 300.0
    # Between empty tokens for an open job, and between unprompted statuses.
    heartbeat: float = 1.0
    # For the balancer's `Version`, and then for the `SetState` that confirms registration.
    handshake: float = 10.0
    ping_interval: float = 3.0
    # After this long without a sign of life, the balancer or another agent is taken for frozen.
    silence: float = 15.0
    # Paddler acknowledges nothing, and a close can overtake a reply that it has yet to forward.
    quiet_before_leaving: float = 1.0
    # Below the 30 seconds that Kubernetes allows by default between SIGTERM and SIGKILL.
    drain_grace: float = 25.0
    # How long a declined job keeps its slot. Paddler picks the least busy worker, and always the
    # same one of equals: without this, a retry would come straight back.
    decline_hold: float = 0.1
    # Between a job's notice and its run, for the balancer to forward what it has read.
    notice_pause: float = 0.02
    first_retry: float = 0.5
    longest_reconnect: float = 15.0
    longest_load_retry: float = 60.0
    # A connection that answered for this long was healthy, and resets the reconnect delay.
    healthy_after: float = 10.0

    # For a load that reports no progress. A slow CPU takes many minutes to warm a large model up.
    longest_load: float = 3600.0
    # Faults that are further apart than this are not held against the worker together.
    fault_memory: float = 3600.0

    # Between looks at the other agents, while waiting for a turn to swap.
    turn_poll: float = 0.5
    # How long an agent that is loading, and shows no progress, holds the others up.
    turn_timeout: float = 600.0
    # Agents that cannot see each other spread their swaps over this long.
    swap_jitter: float = 120.0


class ReconnectBackoff:
    def __init__(self, timing: Timing) -> None:
        self._timing = timing
        self._failures = 0

    def delay(self, answered_for: float, jitter: float) -> float:
        """After a connection that answered for so many seconds, or none. `jitter` is from 0 to 1."""
        timing = self._timing
        # A peer that accepts and then drops us must not be dialled in a tight loop.
        self._failures = 1 if answered_for >= timing.healthy_after else self._failures + 1
        return backoff(self._failures, timing.first_retry, timing.longest_reconnect) * (1 + jitter) / 2
