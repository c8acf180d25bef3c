"""Whole files of rows: reading them, scoring them in order, and writing each answer exactly once."""
