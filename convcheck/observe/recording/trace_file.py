"""This process's trace."""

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
    def is_ours(self) -> bool:
        """False in a launcher, and in a DataLoader's worker."""
        return self._pid == os.getpid()

    def open(self) -> int | None:
        """Returns the steps that an earlier process has taken, or None if the file was open already.

        Called late: launchers and DataLoader workers never get here, and by then the process knows its rank.
        """
        if self._path is not None:
            return None
        rank, world = rank_and_world()
        self.rank = rank
        self._path, self._pid = writer.trace_file(self.folder, rank), os.getpid()
        done = writer.steps_written(self._path)
        self.write(Start(format=writer.FORMAT, rank=rank, world=world, step=done, data_group=rank))
        return done

    def write(self, event: Event) -> dict[str, Any]:
        """Returns its fields, with what was still on a device fetched."""
        assert self._path is not None
        fields: dict[str, Any] = fetch(event)
        writer.append(self._path, fields.pop("kind"), **fields)
        return fields
