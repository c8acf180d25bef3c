"""T5, whose decoder scores each option's words."""
