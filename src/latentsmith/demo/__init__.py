"""A tour of the tool on the starter model."""
