"""The agent's timers, in seconds, and its retry delays."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    # From a job's arrival to its reply, waiting included. Keep-alives defeat Paddler's only
    # timeout, so without this one a client could wait for ever.
    job_deadline: float = 300.0
    # Between empty tokens for an open job, and between unprompted statuses.
    heartbeat: float = 1.0
    # For the balancer's `Version`, and then for the `SetState` that confirms registration.
    handshake: float = 10.0
    # Paddler acknowledges nothing, and a close can overtake a reply that it has yet to forward.
    quiet_before_leaving: float = 1.0
    # Below the 30 seconds that Kubernetes allows by default between SIGTERM and SIGKILL.
    drain_grace: float = 25.0
    # How long a job pinned to another fingerprint keeps its slot. Paddler picks the least busy
    # worker, and always the same one of equals: without this, a retry would come straight back.
    decline_hold: float = 0.1
    first_retry: float = 0.5
    longest_reconnect: float = 15.0
    longest_load_retry: float = 60.0
    # A connection that lasted this long was healthy, and resets the reconnect delay.
    healthy_after: float = 10.0


def backoff(failures: int, first: float, longest: float) -> float:
    """The delay after `failures` in a row: doubling from `first`, and never above `longest`."""
    return min(longest, first * 2.0 ** min(failures - 1, 32))
