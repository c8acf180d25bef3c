"""The checks behind `doctor`. Importing them loads no runtime, which may be what is broken."""
