"""Other servers' requests as jobs, and results and errors in their shapes. One file for each peer."""
