"""An agent's own listener: /metrics, /health and /ready."""

from nimble_worker.agent.monitoring.monitor import Monitor

__all__ = ["Monitor"]
