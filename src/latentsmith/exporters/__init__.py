"""Writing a model for other programs and devices, and checking what was written."""
