"""An agent's own listener: /metrics, /health and /ready."""
