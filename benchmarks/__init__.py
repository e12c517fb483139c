"""Measurements of convcheck. They are not installed with it."""
