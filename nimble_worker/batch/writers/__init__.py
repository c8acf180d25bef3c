"""A writer for each kind of output file."""
