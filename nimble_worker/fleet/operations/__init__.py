"""What an operator does to a fleet: look at it, change its desired state, and compare its workers."""
