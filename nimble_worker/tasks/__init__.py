"""A trained task: its head, and the folder that holds it."""
