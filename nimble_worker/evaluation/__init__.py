"""How far answers can be trusted: their figures against labels, and fitting a calibration."""
