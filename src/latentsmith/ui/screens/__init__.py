"""A module for each screen, with its `ROUTES`."""
