"""Text to named tensors. Knows no denoisers."""
