"""A task: its folder, any trained head, and the catalogue that holds several."""
