"""The files in a run's folder. They alone are ever removed from it, since a user may have put others there."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

WATCH = "watch.json"
FAULT = "convcheck-fault.txt"
STOP = "convcheck-stop"
"""Its presence ends the run."""
CURVES = "+curves.json"
"""Of a finished run's log."""
_OWN = re.compile(
    r"trace-rank\d+\.jsonl|rank\d+\.log|files\.jsonl|(?:gpu-memory|usage)\.json|plot\.png|\.plot\.png\.tmp"
)


def own_names(folder: Path) -> list[Path]:
    """The files that a run would write over. The one that proves the others comes last."""
    paths = list(folder.iterdir()) if folder.is_dir() else []
    return [x for x in paths if _OWN.fullmatch(x.name) or x.name in (FAULT, STOP)] + [
        x for x in paths if x.name in (WATCH, CURVES)
    ]


def holds_a_run(folder: Path) -> bool:
    if os.path.isfile(folder / CURVES):
        return True
    try:
        content = (folder / WATCH).read_bytes()
        keys = set(json.loads(content or "{}"))
        # The first form is that of release 0.1. A full disk leaves the file empty.
        return not content or {"probe_steps", "twin_format"} <= keys or {"numerics", "interventions"} <= keys
    except (OSError, ValueError, TypeError):
        return False


def remove_run(folder: Path) -> None:
    if holds_a_run(folder):
        for path in own_names(folder):
            path.unlink()
