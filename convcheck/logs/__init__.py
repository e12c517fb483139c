"""Reads the logs of finished runs, of any framework, and judges their curves."""
