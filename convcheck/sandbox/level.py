"""Finds out by trial what this machine allows the file guard. Run as a program, it prints that as JSON."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

_PACKAGE_HOME = str(Path(__file__).parents[2])


class Level(NamedTuple):
    overlays: bool = False
    interception: bool = False

    @property
    def is_python_only(self) -> bool:
        return not self.overlays and not self.interception


def detect() -> Level:
    """In a process of its own, since the trials fork."""
    code = f"import runpy, sys; sys.path.append({_PACKAGE_HOME!r}); runpy.run_module({__name__!r}, None, '__main__')"
    with tempfile.TemporaryDirectory(prefix="convcheck-") as scratch:
        answer = subprocess.run([sys.executable, "-I", "-S", "-c", code, scratch], capture_output=True, check=True)
    return Level(*json.loads(answer.stdout))


if __name__ == "__main__":
    from convcheck.sandbox import namespace, seccomp

    print(json.dumps(Level(namespace.overlays_work(sys.argv[1]), seccomp.works())))
