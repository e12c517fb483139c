"""Writes the trace file of this process."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, TextIO

from convcheck.observe.measure import fetch
from convcheck.observe.shards import rank_and_world
from convcheck.trace import writer
from convcheck.trace.events import Event, Start


class TraceFile:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.path: Path | None = None
        """Set this before the file is opened, to write somewhere other than the rank's own file."""
        self._stream: TextIO | None = None
        """Stays open until the process ends, because the file guard makes every `open` slow."""
        self._pid = self.rank = 0

    @property
    def is_open(self) -> bool:
        return self._stream is not None

    @property
    def is_open_in_this_process(self) -> bool:
        """False in a launcher, and in a DataLoader worker that was forked after the file was opened."""
        return self._pid == os.getpid()

    def open(self) -> int:
        """Start or continue this rank's file, and return the number of steps that earlier processes wrote to it.

        This is called only when training begins, so the process has its rank by then, and a launcher never calls it.
        """
        rank, world = rank_and_world()
        self.rank = rank
        path = self.path or writer.trace_file(self.folder, rank)
        done = writer.steps_written(path)
        self._stream, self._pid = path.open("a", encoding="utf-8"), os.getpid()
        self.write(Start(format=writer.FORMAT, rank=rank, world=world, step=done, data_group=rank))
        return done

    def write(self, event: Event) -> dict[str, Any]:
        """Append the event, and return its fields with numbers in place of tensors."""
        assert self._stream is not None
        fields: dict[str, Any] = fetch(event)
        writer.append(self._stream, fields.pop("kind"), **fields)
        return fields
