"""Exact experiments within one step."""
