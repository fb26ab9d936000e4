"""Folders, tables and tars of captioned pictures. Knows no models."""
