"""Reads the scalars in TensorBoard's event files.

TensorBoard's own reader computes checksums in pure Python, which takes minutes for a million records. So this file
splits the records itself, and uses only TensorBoard's protobuf classes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

from convcheck.logs.column_names import find_best, is_split
from convcheck.logs.model import Column, Table, Unreadable

_HEAD, _TAIL = struct.Struct("<QI"), struct.Struct("<I")
Point = tuple[str, int, float]
"""A tag, a step and a value."""


def is_event_file(content: bytes) -> bool:
    return b"brain.Event:" in content[:64]


def read(files: list[Path], root: Path) -> list[Table]:
    """Treat each folder as a run, except that Keras's `train/` and `validation/` belong to their parent's run."""
    runs: dict[Path, list[Point]] = {}
    notes: dict[Path, list[str]] = {}
    for path in files:  # sorted by the timestamp in their names, so a restart follows what it replaces
        folder, prefix = path.parent, ""
        if folder != root and is_split(folder.name):
            folder, prefix = folder.parent, f"{folder.name}/"
        runs.setdefault(folder, []).extend(_read_scalars(path, prefix, notes.setdefault(folder, [])))
    runs = {folder: points for folder, points in runs.items() if points}
    if not runs:
        raise Unreadable("The event files hold no scalars.")
    return [
        _build_table(points, str(folder.relative_to(root)) if len(runs) > 1 else "", notes[folder])
        for folder, points in runs.items()
    ]


def _build_table(points: list[Point], run: str, notes: list[str]) -> Table:
    rows: dict[str, list[int]] = {}
    for row, (tag, _, _) in enumerate(points):
        rows.setdefault(tag, []).append(row)

    def column(indices: range | list[int], part: int) -> Column:
        return Column(np.array(indices, float), np.array([points[row][part] for row in indices], float))

    # Each event has its own step, so a tag that is itself a counter, such as Lightning's `epoch`, is not needed.
    tags = [tag for tag in rows if not find_best([tag], "step") and not find_best([tag], "epoch")]
    columns = {tag: cache(partial(column, rows[tag], 2)) for tag in tags}
    return Table({"step": cache(partial(column, range(len(points)), 1)), **columns}, run, notes, shares_steps=True)


def _read_scalars(path: Path, prefix: str, notes: list[str]) -> Iterator[Point]:
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray

        records = list(_read_records(path, notes))
    except ImportError:
        raise Unreadable("To read TensorBoard's files, run: pip install 'convcheck[tensorboard]'") from None
    for event in map(Event.FromString, records):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                yield prefix + value.tag, event.step, value.simple_value
            elif value.HasField("tensor") and not value.tensor.tensor_shape.dim:
                scalar = make_ndarray(value.tensor)
                if scalar.dtype.kind in "fiu":
                    yield prefix + value.tag, event.step, float(scalar)


def _read_records(path: Path, notes: list[str]) -> Iterator[bytes]:
    from google_crc32c import value as crc32c

    def checksum(data: bytes) -> int:
        plain: int = crc32c(data)
        return ((plain >> 15 | plain << 17) + 0xA282EAD8) & 0xFFFFFFFF

    content, at = path.read_bytes(), 0
    while at + _HEAD.size <= len(content):
        size, size_checksum = _HEAD.unpack_from(content, at)
        end = at + _HEAD.size + size
        is_cut = end + _TAIL.size > len(content)
        if is_cut and checksum(content[at : at + 8]) == size_checksum:
            break
        record = content[at + _HEAD.size : end]
        if is_cut or checksum(record) != _TAIL.unpack_from(content, end)[0]:
            raise Unreadable(f"{path.name} is damaged at byte {at:,} of {len(content):,}.")
        yield record
        at = end + _TAIL.size
    if at < len(content):
        notes.append(f"Ignored the last event of {path.name}, which is incomplete. The run may have been killed.")
