"""Keeps a record of each nightly run, and finds flaky cases and slow drifts across runs.

A "night" is one `convcheck run --history`. `records.py` stores the nights, and `trends.py` follows each case through
them. `report/history.py` shows the result.
"""
