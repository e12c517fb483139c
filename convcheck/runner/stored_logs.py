"""Copies a run's logs to its output folder, which CI jobs upload, with secrets masked and very long logs shortened."""

from __future__ import annotations

import json
import re
from pathlib import Path

from convcheck.core.files import write_atomically
from convcheck.core.secrets import Secrets
from convcheck.trace.folder import FAULT

KEPT_AT_EACH_END = 256 * 1024
_CONTEXT = 65536
"""Bytes that are read beyond a cut, so that a secret that straddles it is still recognised."""
_JSON_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"')


def store_logs(raw: Path, folder: Path, secrets: Secrets) -> None:
    """Copy the logs from the folder `raw`, where the run wrote them, and mask the traces in `folder` in place."""
    for log in raw.glob("rank*.log"):
        (folder / log.name).write_text(masked_log(log, secrets), encoding="utf-8", errors="replace", newline="")
    if (fault := folder / FAULT).exists():
        write_atomically(fault, secrets.hidden(fault.read_text(encoding="utf-8")))
    for trace in folder.glob("trace-rank*.jsonl"):
        _mask_trace(trace, secrets)


def masked_log(log: Path, secrets: Secrets) -> str:
    """Return the log without its secrets. A very long log is cut down to its start and its end."""
    size, context = log.stat().st_size, _CONTEXT + secrets.longest
    with log.open("rb") as stream:

        def read(count: int) -> str:
            return stream.read(count).decode(errors="replace")

        if size <= 2 * (KEPT_AT_EACH_END + context):
            return secrets.hidden(read(size))
        start, after_start = read(KEPT_AT_EACH_END), read(context)
        stream.seek(size - KEPT_AT_EACH_END - context)
        before_end, end = read(context), read(KEPT_AT_EACH_END)
    return (
        secrets.hidden(start + after_start, end=len(start))
        + f"\n[convcheck left out {size - 2 * KEPT_AT_EACH_END:,} bytes here]\n"
        + secrets.hidden(before_end + end, start=len(before_end))
    )


def _mask_trace(trace: Path, secrets: Secrets) -> None:
    """Mask the strings in a trace, since paths, exceptions and metric names come from the program."""
    text = trace.read_text(encoding="utf-8")
    strings = {literal: json.loads(literal) for literal in set(_JSON_STRING.findall(text))}
    together = "\n".join(strings.values())
    if secrets.hidden_in_names(together) != together:
        masked = {literal: json.dumps(secrets.hidden_in_names(value)) for literal, value in strings.items()}
        write_atomically(trace, _JSON_STRING.sub(lambda found: masked[found[0]], text))
