"""Turns suites into jobs, and their traces into results."""
