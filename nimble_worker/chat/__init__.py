"""Conversations and JSON schemas as jobs."""
