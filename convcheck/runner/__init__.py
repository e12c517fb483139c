"""Runs jobs in isolated processes."""
