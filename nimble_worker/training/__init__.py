"""Fits a head to labelled rows."""
