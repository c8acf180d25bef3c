"""The client's side of a fleet: sending jobs through balancers, and again when they are lost."""
