"""Jobs, answers, calibration, errors and settings: what every other package shares."""
