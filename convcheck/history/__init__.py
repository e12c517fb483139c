"""Keeps a record of each nightly run, and finds what only a series of runs can show.

A "night" is one `convcheck run --history`. `records.py` stores the nights, and `trends.py` follows each case through
them. `report/history.py` shows the result.
"""
