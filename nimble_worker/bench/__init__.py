"""Measures a model on this machine, or a server, with jobs that are all distinct."""
