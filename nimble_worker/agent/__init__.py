"""A worker's life under a Paddler balancer."""
