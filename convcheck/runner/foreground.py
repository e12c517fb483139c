"""Runs the user's real job in the foreground, as if the shell had started it, with a companion process beside it.

The job keeps convcheck's process group, terminal and open files. This process only passes signals on and waits. All
other work is the companion's, so that a crash there cannot cost the job its exit code.

A terminal or Slurm signals every process of the group, and then the job must not get the signal a second time from
convcheck. The companion shows which case applies: a signal that it has not received was sent to this process alone.

This process also adopts the job's orphans, among them the forks that trace an inf or NaN. The first process of a
container often reaps nothing, and would leave them as zombies.
"""

from __future__ import annotations

import contextlib
import os
import resource
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from convcheck.core.errors import UsageError
from convcheck.core.watch_limits import FORK_SECONDS
from convcheck.sandbox.linux import PR_SET_CHILD_SUBREAPER, prctl

_NAMES = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
_PASSED_ON = [signal.Signals[name] for name in _NAMES]
_SECONDS_FOR_GROUP_SIGNAL, _SECONDS_FOR_COMPANION = 0.1, FORK_SECONDS + 30.0


class JobStatus:
    """The companion's view of the job."""

    def __init__(self, pipe: int) -> None:
        self._messages = os.fdopen(pipe, "rb", buffering=0)
        self.pid = int(self._messages.readline() or 0)
        """0 if the job could not be started."""
        self.code: int | None = None
        """The exit code, or minus the signal that ended the job. None if that is not known."""

    def has_ended(self, timeout: float) -> bool:
        if not select.select([self._messages], [], [], timeout)[0]:
            return False
        if message := self._messages.readline():
            self.code = int(message)
            return True
        import psutil  # the job's parent has been killed, and only the process table knows of the job

        time.sleep(timeout)
        try:
            return bool(psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return True


def run_in_foreground(command: list[str], env: dict[str, str], companion: Callable[[JobStatus], None]) -> int:
    """Run the command, and `companion` in a forked process. Return the command's code when both have ended."""
    # An ignored signal, as under nohup, must stay ignored for the job to inherit that.
    handled = [x for x in _PASSED_ON if signal.getsignal(x) != signal.SIG_IGN]
    (status_reader, status_writer), (witnessed, witness) = os.pipe(), os.pipe()
    for number in [*handled, signal.SIGCHLD]:
        signal.signal(number, lambda *_: None)
    if (companion_pid := os.fork()) == 0:
        try:
            os.close(status_writer)
            _write_signals_to(witness)
            if (status := JobStatus(status_reader)).pid:
                companion(status)
        finally:
            os._exit(0)
    os.close(status_reader)
    os.close(witness)
    received, wakeup = os.pipe()
    _write_signals_to(wakeup)
    with contextlib.suppress(OSError):  # the job must start even if a container refuses this
        prctl(PR_SET_CHILD_SUBREAPER, 1)
    codes: dict[int, int | None] = {companion_pid: None}
    try:
        job = _start(command, env)
        codes[job.pid] = None
        _send(status_writer, job.pid)
        while (code := _reap(codes, job.pid)) is None:
            if numbers := [x for x in os.read(received, 64) if x in handled]:
                time.sleep(_SECONDS_FOR_GROUP_SIGNAL)
                sent_to_group = os.read(witnessed, 4096) if select.select([witnessed], [], [], 0)[0] else b""
                for alone in (x for x in numbers if x not in sent_to_group):
                    os.kill(job.pid, alone)
        job.returncode = code  # or Popen would warn that the job is still running
        _send(status_writer, code)
    finally:
        os.close(status_writer)
        deadline = time.monotonic() + _SECONDS_FOR_COMPANION
        while _reap(codes, companion_pid) is None and time.monotonic() < deadline:
            time.sleep(0.01)
    return code


def run_alone(command: list[str]) -> int:
    """Run the command in the foreground, with nothing beside it."""

    def wait(status: JobStatus) -> None:
        while not status.has_ended(1.0):
            pass

    return run_in_foreground(command, dict(os.environ), wait)


def exit_like_job(code: int) -> NoReturn:
    """Exit with the job's code, or die of the signal that it died of."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file of this process would replace the job's
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code if code >= 0 else 128 - code)  # the first process of a container survives its own signal


def _start(command: list[str], env: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=env, close_fds=False)
    except OSError as error:
        hint = " Write the command without quotes, as in `-- python train.py`." if " " in command[0] else ""
        raise UsageError(f"{command[0]!r} cannot be started: {error.strerror}.{hint}") from None


def _reap(codes: dict[int, int | None], pid: int) -> int | None:
    """Reap every child that has ended, and note the code of each one in `codes`. Return that of `pid`."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] in codes:
                codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes[pid]


def _write_signals_to(pipe: int) -> None:
    os.set_blocking(pipe, False)
    signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)


def _send(pipe: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):  # the companion has died
        os.write(pipe, b"%d\n" % number)
