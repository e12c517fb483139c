"""Reads suite files, validates them, and expands them into cases.

schema.py defines the keys of a suite file, and model.py the `Suite` that the rest of convcheck uses. Start with
load.py, which turns one into the other: document.py parses the YAML, validation.py checks each key against the types
in values.py, rules.py checks combinations of keys, and matrix.py expands a `matrix:`. Every mistake is collected with
its line number, and all are reported together.
"""
