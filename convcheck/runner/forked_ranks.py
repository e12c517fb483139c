"""Runs torchrun in a process that has its libraries loaded, so that each rank is a fork of it and imports nothing."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Sequence
from typing import IO, Any, NoReturn

import psutil

from convcheck.runner.launch import python_arguments
from convcheck.runner.supervisor import Become

TORCHRUN = "torch.distributed.run"
_STARTS_RANKS = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"


def is_torchrun(arguments: list[str]) -> bool:
    return arguments[:2] == ["-m", TORCHRUN]


def forks_its_ranks(arguments: list[str]) -> bool:
    """With --run-path, torchrun starts them by other means, which need the observer in torchrun itself."""
    return is_torchrun(arguments) and not importlib.import_module(TORCHRUN).parse_args(arguments[2:]).run_path


def run_torchrun(arguments: list[str], become: Become) -> None:
    torchrun = importlib.import_module(TORCHRUN)
    # Under a torch that starts them elsewhere, ranks are new processes, which is only slower.
    if starter := sys.modules.get(_STARTS_RANKS):
        vars(starter)["Popen"] = functools.partial(_start, become)
    torchrun.main(arguments[2:])


def _start(become: Become, args: Sequence[str], **options: Any) -> subprocess.Popen[bytes] | _Rank:
    if python_arguments(list(args)) is None:
        return subprocess.Popen(args, **options)
    if not (pid := os.fork()):
        _be_rank(become, {"argv": list(args), "env": options["env"]}, options["stdout"], options["stderr"])
    return _Rank(pid)


def _be_rank(become: Become, process: dict[str, Any], *streams: IO[str] | None) -> NoReturn:
    try:
        os.setsid()  # torchrun ends a rank by its process group
        for descriptor, stream in enumerate(streams, 1):
            if stream:
                os.dup2(stream.fileno(), descriptor)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        become(process)
    except BaseException:
        traceback.print_exc()
    os._exit(127)


class _Rank:
    """What torchrun uses of a Popen."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            try:
                self.returncode = int(psutil.Process(self.pid).wait(timeout) or 0)
            except psutil.TimeoutExpired as late:
                raise subprocess.TimeoutExpired(str(self.pid), late.seconds) from None
        return self.returncode

    def poll(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode
