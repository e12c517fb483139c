"""Writes the trace file of this process."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from convcheck.observe.measure import fetch
from convcheck.observe.shards import rank_and_world
from convcheck.trace import writer
from convcheck.trace.events import Event, Start


class TraceFile:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path: Path | None = None
        self._pid = self.rank = 0

    @property
    def is_open(self) -> bool:
        return self._path is not None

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
        self._path, self._pid = writer.trace_file(self.folder, rank), os.getpid()
        done = writer.steps_written(self._path)
        self.write(Start(format=writer.FORMAT, rank=rank, world=world, step=done, data_group=rank))
        return done

    def write(self, event: Event) -> dict[str, Any]:
        """Append the event, and return its fields with numbers in place of tensors."""
        assert self._path is not None
        fields: dict[str, Any] = fetch(event)
        writer.append(self._path, fields.pop("kind"), **fields)
        return fields
