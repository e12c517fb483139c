"""Names the files in a run's folder. Only these are ever removed, since a user may have put other files there."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

RUN_PLAN = "watch.json"
"""The run folders of earlier releases are recognised by this name."""
FAULT = "convcheck-fault.txt"
STOP = "convcheck-stop"
"""Creating this file ends the run."""
IDLE = "convcheck-idle"
"""Marks a run in which an observed process ended without having begun to train."""
LAST_STEP = "convcheck-last-step"
"""Where the ranks agree on their number of steps, if they choose it themselves."""
CURVES = "+curves.json"
"""The curves that `convcheck compare` read from a log."""
_OWN = re.compile(
    r"trace-rank\d+\.jsonl|rank\d+\.log|files\.jsonl|(?:gpu-memory|usage)\.json|plot\.png|\.plot\.png\.tmp"
    r"|fork-(?:\d+|unfinished)\.jsonl"
)


def forked_trace(folder: Path, index: int | None) -> Path:
    """Return the finished trace of a twin that this run forked. With no index, return the one being written."""
    return folder / f"fork-{'unfinished' if index is None else index}.jsonl"


def own_names(folder: Path) -> list[Path]:
    """List the files that a run would overwrite. The file that `holds_a_run` looks for comes last."""
    paths = list(folder.iterdir()) if folder.is_dir() else []
    return [x for x in paths if _OWN.fullmatch(x.name) or x.name in (FAULT, STOP, IDLE, LAST_STEP)] + [
        x for x in paths if x.name in (RUN_PLAN, CURVES)
    ]


def holds_a_run(folder: Path) -> bool:
    if os.path.isfile(folder / CURVES):
        return True
    try:
        content = (folder / RUN_PLAN).read_bytes()
        keys = set(json.loads(content or "{}"))
        # A full disk leaves the file empty. Release 0.1 wrote the first pair of keys.
        return not content or {"probe_steps", "twin_format"} <= keys or {"numerics", "interventions"} <= keys
    except (OSError, ValueError, TypeError):
        return False


def remove_run(folder: Path) -> None:
    if holds_a_run(folder):
        for path in own_names(folder):
            path.unlink()
