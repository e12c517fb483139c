"""The `convcheck` command line, built on typer.

app.py lists the commands. Each command's file parses its options, calls `convcheck.api` and prints the outcome.
entry_point.py has `main`, which handles signals, errors and exit codes. Commands import what they need only when they
run, which keeps --help fast.
"""

from convcheck.cli.entry_point import main

__all__ = ["main"]
