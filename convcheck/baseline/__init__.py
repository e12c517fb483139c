"""Builds, stores and compares baselines."""
