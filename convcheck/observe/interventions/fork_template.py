"""Makes further twins as forks of one twin's process, so that they share the program's set-up.

Just before training begins, the process forks a *template*, which waits. When the process has taken its own steps, the
template forks one twin after another, until it has made them all or the judge stops the run. Each twin undoes its
changes to files, and its finished trace appears under the name that `forked_trace` gives. `judge/twin_forks.py`
verifies the traces before it uses them.

A fork has none of its parent's threads and children, and might wait for them forever. So a template is also made just
before the set-up starts a thread or a data loader's workers, and the latest template is the one that is used.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from convcheck.observe import seeds
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.numerics.twins import Twin
from convcheck.observe.recording.trace_file import TraceFile
from convcheck.observe.wrapping import around
from convcheck.sandbox.policy import SANDBOX_VARIABLE, Policy
from convcheck.sandbox.rewind import Rewind
from convcheck.trace.folder import forked_trace
from convcheck.trace.writer import trace_file

_MAX_EARLY_TEMPLATES = 16
"""A set-up may start thousands of short threads, and a fork of a large process is slow."""


class ForkTemplate(Intervention):
    """This must be the last listener, because a fork exits in `run_ends`."""

    def __init__(self, twin: Twin, trace: TraceFile, indices: list[int]) -> None:
        self._twin, self._trace, self._indices = twin, trace, indices
        self._rewind = Rewind(Policy.load(os.environ[SANDBOX_VARIABLE]), trace.folder)
        self._template: socket.socket | None = None
        """The connection to the template, which exits if this is closed."""
        self._early_templates, self._pid = 0, os.getpid()
        self._is_set_up = self._is_fork = False

    def install(self) -> None:
        @around("start", threading.Thread)
        def start(original: Callable[..., None], thread: threading.Thread) -> None:
            # An executor starts its threads under a lock that `os.fork` also takes.
            if getattr(getattr(thread, "_target", None), "__module__", None) != "concurrent.futures.thread":
                self._make_early_template()
            original(thread)

        @around("__iter__", DataLoader)
        def iterate(original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
            if loader.num_workers:
                self._make_early_template()
            return original(loader)

    def optimizer_built(self) -> None:
        self._end_set_up()

    def program_moves_on(self) -> None:
        self._end_set_up()

    def run_ends(self) -> None:
        if not self._trace.is_open_in_this_process:
            return
        if self._is_fork:
            os._exit(0 if self._rewind.restore_files() else 1)
        if self._template and self._rewind.restore_files():
            with contextlib.suppress(OSError):  # the system may have killed the template
                self._template.send(b".")
                self._template.recv(1)  # returns when the template has exited

    def _end_set_up(self) -> None:
        if not self._is_set_up:
            self._make_template()
            self._is_set_up = True

    def _make_early_template(self) -> None:
        if not self._is_set_up and self._early_templates < _MAX_EARLY_TEMPLATES:
            self._early_templates += self._make_template()

    def _make_template(self) -> bool:
        """Replace the template if the process can be forked now, and return whether it could."""
        if os.getpid() != self._pid or self._trace.is_open or not _can_fork() or self._rewind.has_real_database():
            return False
        if self._template:
            self._template.close()
        self._rewind.mark()
        self._template, templates_end = socket.socketpair()
        with templates_end:
            if child := seeds.fork_with_same_seeds():
                with contextlib.suppress(ChildProcessError):  # the program may ignore SIGCHLD
                    os.waitpid(child, 0)
                return True
            try:
                self._template.close()
                # The template is a grandchild, so that it is no child of the program's.
                if not seeds.fork_with_same_seeds() and templates_end.recv(1):
                    self._fork_twins()
            finally:
                if not self._is_fork:  # only a twin may return into the program
                    os._exit(0)
        return True

    def _fork_twins(self) -> None:
        """Fork the twins in turn. Each fork returns from this call, and goes on to train."""
        folder = self._trace.folder
        unfinished = forked_trace(folder, None)
        shutil.copy(trace_file(folder, 0), unfinished)
        unfinished.rename(forked_trace(folder, self._twin.index))
        for index in self._indices:
            self._rewind.restore_offsets()
            if not (child := seeds.fork_with_same_seeds()):
                self._is_fork, self._twin.index, self._trace.path = True, index, unfinished
                return
            if os.waitpid(child, 0)[1]:
                return
            unfinished.rename(forked_trace(folder, index))


def _can_fork() -> bool:
    threads = [x for x in threading.enumerate() if type(x).__name__ != "TMonitor"]  # tqdm's only redraws its bars
    if len(threads) > 1 or torch.get_num_threads() > 1 or torch.distributed.is_initialized():
        return False
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return True
    return False
