"""Benchmarks of convcheck. They are not part of the installed package."""
