"""Imports matplotlib when the first plot is drawn. It is slow to import, so start-up does not wait for it."""

from __future__ import annotations

import contextlib
import os
import sys

from convcheck.sandbox.policy import cache_home


def keep_out_of_home() -> None:
    """For the command line. matplotlib would otherwise leave its settings folder and font list in the home folder."""
    os.environ.setdefault("MPLCONFIGDIR", f"{cache_home(os.environ)}/convcheck/matplotlib")


def load() -> None:
    """Call this before importing matplotlib, or a module that does.

    A notebook passes its MPLBACKEND to every command that it starts. matplotlib refuses to load where that backend is
    not installed, though the reports use none.
    """
    if "matplotlib" in sys.modules or not os.environ.get("MPLBACKEND"):
        return
    backend = os.environ.pop("MPLBACKEND")
    try:
        import matplotlib
    finally:
        os.environ["MPLBACKEND"] = backend
    with contextlib.suppress(ValueError):
        matplotlib.rcParams["backend"] = backend  # for the plots of a program that calls convcheck
