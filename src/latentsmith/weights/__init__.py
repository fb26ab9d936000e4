"""Finding, identifying and streaming weights. Knows no family names."""
