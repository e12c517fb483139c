"""Checks releases of transformers with known bugs against a healthy release, by `convcheck check --reference`."""
