"""TensorBoard's event files.

Its own reader checks each record in pure Python, which takes minutes for a million. So only its messages are used.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

from convcheck.logs import names
from convcheck.logs.model import Column, Table, Unreadable

_HEAD, _TAIL = struct.Struct("<QI"), struct.Struct("<I")
Point = tuple[str, int, float]


def is_events(content: bytes) -> bool:
    return b"brain.Event:" in content[:64]


def read(files: list[Path], root: Path) -> list[Table]:
    """Each folder is a run. One that is named for a split, as Keras makes them, is part of its parent."""
    runs: dict[Path, list[Point]] = {}
    notes: dict[Path, list[str]] = {}
    for path in files:  # their names start with the time, so a restart comes after what it replaces
        folder, prefix = path.parent, ""
        if folder != root and names.is_split(folder.name):
            folder, prefix = folder.parent, f"{folder.name}/"
        runs.setdefault(folder, []).extend(_scalars(path, prefix, notes.setdefault(folder, [])))
    runs = {folder: points for folder, points in runs.items() if points}
    if not runs:
        raise Unreadable("Its events hold no scalar.")
    alone = len(runs) == 1
    return [_table(x, "" if alone else str(folder.relative_to(root)), notes[folder]) for folder, x in runs.items()]


def _table(points: list[Point], run: str, notes: list[str]) -> Table:
    rows: dict[str, list[int]] = {}
    for row, (tag, _, _) in enumerate(points):
        rows.setdefault(tag, []).append(row)

    def column(own: range | list[int], part: int) -> Column:
        return Column(np.array(own, float), np.array([points[row][part] for row in own], float))

    # An event has its own step, so a tag that counts too, as Lightning's `epoch`, is of no use.
    tags = [tag for tag in rows if not names.best([tag], "step") and not names.best([tag], "epoch")]
    columns = {tag: cache(partial(column, rows[tag], 2)) for tag in tags}
    return Table({"step": cache(partial(column, range(len(points)), 1)), **columns}, run, notes, shares_steps=True)


def _scalars(path: Path, prefix: str, notes: list[str]) -> Iterator[Point]:
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray

        records = list(_records(path, notes))
    except ImportError:
        raise Unreadable("TensorBoard's files need an extra: pip install 'convcheck[tensorboard]'") from None
    for event in map(Event.FromString, records):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield prefix + value.tag, event.step, value.simple_value
            elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                scalar = make_ndarray(value.tensor)
                if scalar.dtype.kind in "fiu":
                    yield prefix + value.tag, event.step, float(scalar)


def _records(path: Path, notes: list[str]) -> Iterator[bytes]:
    from google_crc32c import value as crc32c

    def masked(data: bytes) -> int:
        plain: int = crc32c(data)
        return ((plain >> 15 | plain << 17) + 0xA282EAD8) & 0xFFFFFFFF

    content, at = path.read_bytes(), 0
    while at + _HEAD.size <= len(content):
        size, size_sum = _HEAD.unpack_from(content, at)
        end = at + _HEAD.size + size
        is_cut = end + _TAIL.size > len(content)
        if is_cut and masked(content[at : at + 8]) == size_sum:
            break
        record = content[at + _HEAD.size : end]
        if is_cut or masked(record) != _TAIL.unpack_from(content, end)[0]:
            raise Unreadable(f"{path.name} is damaged at byte {at:,} of {len(content):,}.")
        yield record
        at = end + _TAIL.size
    if at < len(content):
        notes.append(f"The last event of {path.name} is cut short, as after a kill.")
