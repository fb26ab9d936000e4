"""Noise, training targets and samplers. Knows no networks."""
