"""Python runs this at start-up in every process of a watched run, because its folder is on PYTHONPATH.

The interpreter may belong to another environment, so this makes `convcheck` importable, and nothing else of ours.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_HOME = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


class _Finder:
    """Finds convcheck, and starts the observer as soon as the program has imported torch."""

    _finding_torch = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name == "convcheck":
            return importlib.machinery.PathFinder.find_spec(name, [_HOME])
        if name != "torch" or self._finding_torch:
            return None
        self._finding_torch = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding_torch = False
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_watch(module: Any) -> None:
                load(module)
                importlib.import_module("convcheck.observe.start").start()

            spec.loader.exec_module = load_and_watch  # type: ignore[method-assign]
        return spec


def _run_the_environments_own() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


# A node that does not share the run's folder trains unwatched, and convcheck names the ranks that left no trace.
if os.path.isdir(os.environ.get("CONVCHECK_RUN", "")):
    sys.meta_path.insert(0, _Finder())
    importlib.import_module("convcheck.observe.process").prepare()
_run_the_environments_own()
