"""What an agent's probes and gauges show."""

from collections.abc import Sequence
from dataclasses import dataclass

from nimble_worker.core.scorer import ModelInfo


@dataclass(frozen=True)
class AgentHealth:
    """`fault` says why the worker is unsound. Loading, draining or having no balancer is no fault."""

    fault: str | None = None
    connected: bool = False
    slots_offered: int = 0
    slots_busy: int = 0
    model: str | None = None
    tasks: Sequence[ModelInfo] = ()
    # Why the last connection failed or ended.
    connection_failure: str | None = None

    @property
    def obstacle(self) -> str | None:
        """Why it is not ready."""
        if self.fault or not self.connected:
            cause = f": {self.connection_failure}" if self.connection_failure else ""
            return self.fault or f"not connected to the balancer{cause}"
        if not self.slots_offered:
            return "no model is loaded" if self.model is None else "offering no slots"
        return None
