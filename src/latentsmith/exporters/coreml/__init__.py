"""Core ML packages, written and checked on any system."""
