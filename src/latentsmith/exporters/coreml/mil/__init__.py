"""MIL, the language of Core ML programs: translating graphs into it, storing it and running it. Knows no models."""
