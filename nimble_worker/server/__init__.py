"""The HTTP API and its playground, in front of any scorer."""
