"""Moved to baseline/early.py."""

from convcheck.baseline.early import samples_of  # noqa: F401
