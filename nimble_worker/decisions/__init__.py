"""Jobs, answers and their arithmetic. Nothing here knows a model or a device."""
