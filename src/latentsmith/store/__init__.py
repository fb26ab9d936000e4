"""Content-addressed, checksummed, crash-safe storage of named tensors. Knows nothing of what they mean."""
