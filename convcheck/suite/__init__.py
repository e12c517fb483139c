"""Reads and validates suite files, and expands them into cases."""
