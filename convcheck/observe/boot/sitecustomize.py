"""Starts the observer in every Python process of a run. Python imports this file because it is on PYTHONPATH.

The interpreter may belong to another environment, so this file makes `convcheck` importable without adding
convcheck's own site-packages to `sys.path`.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib.machinery import PathFinder

_BOOT_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(_BOOT_FOLDER)))


def _import_from(folders: list[str], name: str) -> None:
    spec = PathFinder.find_spec(name, folders)
    if spec and spec.loader:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start_observer_after_torch() -> None:
    _import_from([_PACKAGE_PARENT], "convcheck")
    from convcheck.observe import process
    from convcheck.sandbox.importing import after_import

    after_import("torch", lambda torch: importlib.import_module("convcheck.observe.start").start())
    process.prepare()


def _start_watching(torch: object) -> None:
    try:
        reason = importlib.import_module("convcheck.observe.watching.hooks").install()
    except Exception as error:  # an old Python or torch may not even import convcheck
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
    if reason:
        print(f"convcheck: this process runs unwatched: {reason}.", file=sys.stderr)


def _start_watching_after_torch() -> None:
    _import_from([_PACKAGE_PARENT], "convcheck")
    from convcheck.sandbox.importing import after_import

    after_import("torch", _start_watching)


# A node that cannot see the run's folder trains unobserved, and convcheck later names the ranks that left no trace.
if os.path.isdir(os.environ.get("CONVCHECK_RUN", "")):
    _start_observer_after_torch()
elif "CONVCHECK_WATCH" in os.environ:
    _start_watching_after_torch()

# This file hides the environment's own sitecustomize, which must still run.
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _BOOT_FOLDER]
_import_from(sys.path, "sitecustomize")
