"""Filling the store from a dataset."""
