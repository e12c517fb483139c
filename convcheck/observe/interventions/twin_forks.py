"""Makes further twins as forks of one twin's process, so that they share the program's set-up.

Just before training begins, the process forks a *template*, which waits. When the process has taken its own steps, the
template forks one twin after another, until it has made them all or the judge stops the run. Each finished trace
appears under the name that `forked_trace` gives. `judge/twin_forks.py` verifies the traces before it uses them.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import threading

import torch

from convcheck.observe import seeds
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.numerics.twins import Twin
from convcheck.observe.recording.trace_file import TraceFile
from convcheck.trace.folder import forked_trace
from convcheck.trace.writer import trace_file


class TwinForks(Intervention):
    """This must be the last listener, because a fork exits in `run_ends`."""

    def __init__(self, twin: Twin, trace: TraceFile, indices: list[int]) -> None:
        self._twin, self._trace, self._indices = twin, trace, indices
        self._is_set_up = self._is_fork = False
        self._template: tuple[int, int] | None = None
        """The template's pid, and the pipe that wakes it."""

    def optimizer_built(self) -> None:
        self._end_set_up()

    def program_moves_on(self) -> None:
        self._end_set_up()

    def run_ends(self) -> None:
        if not self._trace.is_open_in_this_process:
            return
        if self._is_fork:
            os._exit(0)
        if self._template:
            pid, pipe = self._template
            with contextlib.suppress(OSError):  # the program or the system may have killed the template
                os.write(pipe, b"go")
                os.waitpid(pid, 0)

    def _end_set_up(self) -> None:
        if self._is_set_up:
            return
        self._is_set_up = True
        if self._trace.is_open or not _can_fork():
            return
        templates_end, our_end = os.pipe()
        if pid := seeds.fork_with_same_seeds():
            os.close(templates_end)
            self._template = pid, our_end
            return
        os.close(our_end)
        try:
            if os.read(templates_end, 1):  # the pipe is empty if the process ended without having trained
                self._fork_twins()
        finally:
            if not self._is_fork:  # the template must never return into the program
                os._exit(0)

    def _fork_twins(self) -> None:
        """Fork the twins in turn. Each fork returns from this call, and goes on to train."""
        folder = self._trace.folder
        unfinished = forked_trace(folder, None)
        shutil.copy(trace_file(folder, 0), unfinished)
        unfinished.rename(forked_trace(folder, self._twin.index))
        for index in self._indices:
            if not (pid := seeds.fork_with_same_seeds()):
                self._is_fork, self._twin.index, self._trace.path = True, index, unfinished
                return
            if os.waitpid(pid, 0)[1]:
                return
            unfinished.rename(forked_trace(folder, index))


def _can_fork() -> bool:
    """A fork has no other threads and no children, so a program that has started any might wait for them forever."""
    threads = [x for x in threading.enumerate() if type(x).__name__ != "TMonitor"]  # tqdm's only redraws its bars
    if len(threads) > 1 or torch.get_num_threads() > 1 or torch.distributed.is_initialized():
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return True
    return False
