"""Hands a watched job's samples to the judge, as files. It never waits for the judge."""

from __future__ import annotations

import io
import itertools
import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from convcheck.observe.recording.trace_file import TraceFile
from convcheck.observe.shards import rank_and_world
from convcheck.trace.events import Event, Start
from convcheck.trace.samples import Kind, SampleFile
from convcheck.trace.writer import FORMAT

_MAX_UNREAD_FILES = 64
"""If the judge has died, older files are deleted, so that they cannot fill the disk."""


class TraceBuffer(TraceFile):
    """A trace in memory."""

    def __init__(self, events: Sequence[Event] = ()) -> None:
        super().__init__(Path())
        self._stream = self.text = io.StringIO()
        self.rank, world = rank_and_world()
        for event in (Start(format=FORMAT, rank=self.rank, world=world, step=0), *events):
            self.write(event)


class SampleWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._written: deque[Path] = deque()
        self._numbers = itertools.count()
        self._has_failed = False

    def write(self, step: int, kind: Kind, trace: TraceBuffer) -> None:
        file = SampleFile(step, kind, trace.rank, next(self._numbers))
        self._put(file, trace.text.getvalue())
        self._written.append(self._folder / file.name)
        if len(self._written) > _MAX_UNREAD_FILES:
            with suppress(OSError):
                self._written.popleft().unlink()

    def reserve_for_fork(self, step: int) -> Callable[[Event | None], None]:
        """Write an empty file, which makes the judge wait. Return the function with which the fork replaces it."""
        file = SampleFile(step, "losses", rank_and_world()[0], next(self._numbers))
        self._put(file, "")
        return lambda event: self._put(file, TraceBuffer([event] if event else []).text.getvalue())

    def _put(self, file: SampleFile, text: str) -> None:
        draft = self._folder / f".rank{file.rank}-{os.getpid()}.tmp"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(text, encoding="utf-8")
            draft.replace(self._folder / file.name)
        except OSError as error:
            if not self._has_failed:
                say(f"samples are lost while {self._folder} cannot be written: {error.strerror}. The job goes on.")
            self._has_failed = True


def say(message: str) -> None:
    """Print a line from inside the job, for what cannot reach the judge."""
    with suppress(OSError):
        os.write(2, f"convcheck: {message.splitlines()[0]}\n".encode(errors="backslashreplace"))
