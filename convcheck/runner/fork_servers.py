"""The processes that jobs are forked from: one for each list of modules and each environment."""

from __future__ import annotations

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from convcheck.runner import launch
from convcheck.runner.job import Job

_HOME = str(Path(__file__).parent.parent.parent)
_MOST = 4
"""Each holds about half a gigabyte."""


def why_not_forked(job: Job) -> str:
    if any("{scratch}" in value for value in job.env.values()):
        return "its `env:` names {scratch}, which is new in each run, and libraries read variables as they load"
    return ""


class ForkServers:
    """Not safe from several threads."""

    def __init__(self) -> None:
        self._running: dict[str, tuple[subprocess.Popen[bytes], socket.socket]] = {}
        self._retired: list[subprocess.Popen[bytes]] = []
        self._temporary: list[str] = []
        """Each server's TMPDIR, for what libraries leave there as they load."""

    def connect(self, job: Job) -> socket.socket:
        """To a keeper of its own."""
        key = json.dumps([job.preload, job.env], sort_keys=True)
        server = self._running.pop(key, None)
        if server is None or server[0].poll() is not None:
            self._temporary.append(tempfile.mkdtemp(prefix="convcheck-"))
            server = spawn("preloaded", job.preload, _as_at_start_up(job.env) | {"TMPDIR": self._temporary[-1]})
        self._running[key] = server
        if len(self._running) > _MOST:
            process, control = self._running.pop(next(iter(self._running)))
            control.close()  # it still serves the jobs that it has been sent
            self._retired.append(process)
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(server[1], [b"j"], [theirs.fileno()])
        return ours

    def close(self) -> None:
        for process, control in self._running.values():
            control.close()
            self._retired.append(process)
        for process in self._retired:
            process.kill()
            process.wait()
        for folder in self._temporary:
            shutil.rmtree(folder, ignore_errors=True)
        self._running, self._retired, self._temporary = {}, [], []


def _as_at_start_up(env: dict[str, str]) -> dict[str, str]:
    """A relative folder on PYTHONPATH is in the job's own view, so it is added after the fork."""
    filled = {name: value.replace("{python}", sys.executable) for name, value in env.items()}
    path = filled.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    return filled | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, path.split(os.pathsep)))}


def spawn(module: str, arguments: list[str], env: dict[str, str]) -> tuple[subprocess.Popen[bytes], socket.socket]:
    ours, theirs = socket.socketpair()
    # Thread pools do not survive a fork, so none may start before it.
    quiet = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    target = f"convcheck.runner.{module}"
    code = f"import runpy, sys; sys.path.append({_HOME!r}); runpy.run_module({target!r}, None, '__main__')"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", code, str(theirs.fileno()), *arguments],
            env=launch.base_environment() | env | quiet,
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for convcheck, which then ends the jobs in good order
        )
    return process, ours
