"""A loaded model, and its supervision."""
