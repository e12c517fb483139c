"""Reads the scalars in TensorBoard's event files.

TensorBoard's own reader computes checksums in pure Python, which takes minutes for a million records. So this file
splits the records itself, and uses only TensorBoard's protobuf classes.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from convcheck.logs.column_names import is_split
from convcheck.logs.model import Table, Unreadable
from convcheck.logs.readers import layouts
from convcheck.trace.signals import Series

_HEAD, _TAIL = struct.Struct("<QI"), struct.Struct("<I")


@dataclass
class _Scalars:
    steps: array[float] = field(default_factory=lambda: array("d"))
    values: array[float] = field(default_factory=lambda: array("d"))
    last_time: float = 0


@dataclass
class _Session:
    """What one process wrote into one file, from its start or restart."""

    start_time: float
    purge_step: int | None = None
    """The step of a `SessionLog.START` event, which discards the earlier events from that step on."""
    tags: dict[str, _Scalars] = field(default_factory=dict)
    has_hyperparameters: bool = False


def is_event_file(path: Path) -> bool:
    with path.open("rb") as file:
        return b"brain.Event:" in file.read(64)


def read(files: list[Path], root: Path) -> list[Table]:
    """Treat each folder as a run, except that Keras's `train/` and `validation/` belong to their parent's run."""
    runs: dict[Path, dict[str, list[_Session]]] = {}
    notes: dict[Path, list[str]] = {}
    for path in files:
        folder, prefix = path.parent, ""
        if folder != root and is_split(folder.name):
            folder, prefix = folder.parent, f"{folder.name}/"
        runs.setdefault(folder, {}).setdefault(prefix, []).extend(_read_sessions(path, notes.setdefault(folder, [])))
    runs = {folder: x for folder, x in runs.items() if _is_run([session for own in x.values() for session in own])}
    if not runs:
        raise Unreadable("The event files hold no scalars that were logged during training.")
    return [
        _build_table(splits, str(folder.relative_to(root)) if len(runs) > 1 else "", notes[folder])
        for folder, splits in runs.items()
    ]


def _is_run(sessions: list[_Session]) -> bool:
    """`add_hparams` makes a folder of its own, with one final value of each metric."""
    longest = max((len(x.steps) for session in sessions for x in session.tags.values()), default=0)
    return longest > (1 if any(session.has_hyperparameters for session in sessions) else 0)


def _build_table(splits: dict[str, list[_Session]], run: str, notes: list[str]) -> Table:
    series, restarts = {}, {}
    for prefix, sessions in splits.items():
        sessions.sort(key=lambda session: session.start_time)
        for tag in dict.fromkeys(tag for session in sessions for tag in session.tags):
            steps, values, restarts[prefix + tag] = _join_sessions(sessions, tag)
            series[prefix + tag] = steps, values
    return replace(layouts.join_series(series, run, notes), restarts=restarts)


def _join_sessions(sessions: list[_Session], tag: str) -> tuple[Series, Series, dict[int, float]]:
    """Return a tag's steps, values and restarts. Sessions that ran at the same time are ranks, and not restarts."""
    attempts: list[list[_Scalars]] = []
    purges: dict[int, float] = {}
    for session in sessions:
        own, latest = session.tags.get(tag), attempts[-1] if attempts else []
        if any(session.start_time < x.last_time for x in latest):
            latest += [own] if own else []
        elif not (own and latest and (own.steps, own.values) == (latest[0].steps, latest[0].values)):
            starts = [] if session.purge_step is None else [float(session.purge_step)]
            # As in TensorBoard, a later file also replaces a tag's values from its own first step on.
            starts += own.steps[:1] if own else []
            purges[len(attempts)] = min([*starts, purges.get(len(attempts), np.inf)])
            attempts += [[own]] if own else []
    steps, values = [], []
    for ranks in attempts:
        joined = np.concatenate([x.steps for x in ranks])
        order = np.argsort(joined, kind="stable") if len(ranks) > 1 else slice(None)
        steps.append(joined[order])
        values.append(np.concatenate([x.values for x in ranks])[order])
    restarts = {sum(map(len, steps[:at])): step for at, step in purges.items() if at and step <= steps[at - 1].max()}
    return np.concatenate(steps), np.concatenate(values), restarts


def _read_sessions(path: Path, notes: list[str]) -> list[_Session]:
    try:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.util.tensor_util import make_ndarray

        sessions: list[_Session] = []
        for event in map(Event.FromString, _read_records(path, notes)):
            if event.HasField("session_log") and event.session_log.status == SessionLog.START:
                sessions.append(_Session(event.wall_time, event.step))
            elif not sessions:
                sessions.append(_Session(event.wall_time))
            session = sessions[-1]
            for value in event.summary.value:
                if value.tag.startswith("_hparams_/"):
                    session.has_hyperparameters = True
                    continue
                if value.HasField("simple_value"):
                    number = value.simple_value
                elif not value.HasField("tensor") or value.tensor.tensor_shape.dim:
                    continue
                elif (scalar := make_ndarray(value.tensor)).dtype.kind in "fiu":
                    number = float(scalar)
                else:
                    continue
                own = session.tags.get(value.tag) or session.tags.setdefault(value.tag, _Scalars())
                own.steps.append(event.step)
                own.values.append(number)
                own.last_time = event.wall_time
    except ImportError:
        raise Unreadable("To read TensorBoard's files, run: pip install 'convcheck[tensorboard]'") from None
    return sessions


def _read_records(path: Path, notes: list[str]) -> Iterator[bytes]:
    from google_crc32c import value as crc32c

    def checksum(data: bytes) -> int:
        plain: int = crc32c(data)
        return ((plain >> 15 | plain << 17) + 0xA282EAD8) & 0xFFFFFFFF

    total, at = path.stat().st_size, 0
    with path.open("rb") as file:
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            size, size_checksum = _HEAD.unpack(head)
            end = at + _HEAD.size + size + _TAIL.size
            if end > total and checksum(head[:8]) == size_checksum:
                break
            if end > total or checksum(record := file.read(size)) != _TAIL.unpack(file.read(_TAIL.size))[0]:
                raise Unreadable(f"{path.name} is damaged at byte {at:,} of {total:,}.")
            yield record
            at = end
    if at < total:
        notes.append(f"Ignored the last event of {path.name}, which is incomplete. The run may have been killed.")
