"""Fork servers, which spare each job the seconds that importing torch takes.

A server imports torch and the suite's `preload:` modules, but never uses them. For each job it forks a supervisor,
whose children run the job's Python code in place (`forked_python.py`). `ForkServers` runs in convcheck's own
process, and `main` runs in the server.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable

from convcheck.runner import launch
from convcheck.runner.forked_python import find_torch_aliases, run_in_place
from convcheck.runner.job import Job
from convcheck.runner.supervisor import supervise
from convcheck.sandbox.policy import library_caches
from convcheck.sandbox.python_guard import refusing_writes

_ALWAYS_LOADED = ("torch", "torch._dynamo", "convcheck.observe.start")
_MAX_SERVERS = 4
"""Each server holds about half a gigabyte of memory."""


def why_not_forked(job: Job) -> str:
    """Return why the job's environment rules out a fork, or "" if it does not."""
    if any("{scratch}" in value for value in job.env.values()):
        return "its `env:` uses {scratch}, which differs in each run, so every run must import its libraries again"
    return ""


class ForkServers:
    """Keeps one server for each list of modules and each environment. It is not thread-safe."""

    def __init__(self) -> None:
        self._running: dict[str, tuple[subprocess.Popen[bytes], socket.socket]] = {}
        self._retired: list[subprocess.Popen[bytes]] = []
        self._temporary: list[str] = []
        """Each server's TMPDIR, which holds what libraries leave there while they are imported."""

    def connect(self, job: Job) -> socket.socket:
        """Ask a server to fork a new supervisor for the job, and return the connection to that supervisor."""
        key = json.dumps([job.preload, job.env], sort_keys=True)
        server = self._running.pop(key, None)
        if server is None or server[0].poll() is not None:
            server = self._start(job)
        self._running[key] = server
        if len(self._running) > _MAX_SERVERS:
            process, control = self._running.pop(next(iter(self._running)))
            control.close()  # the server still starts the jobs that it has already received
            self._retired.append(process)
        ours, supervisors_end = socket.socketpair()
        with supervisors_end:
            socket.send_fds(server[1], [b"j"], [supervisors_end.fileno()])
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

    def _start(self, job: Job) -> tuple[subprocess.Popen[bytes], socket.socket]:
        self._temporary.append(tempfile.mkdtemp(prefix="convcheck-"))
        env = launch.helper_environment(_server_variables(job.env) | {"TMPDIR": self._temporary[-1]})
        control, servers_end = socket.socketpair()
        with servers_end:
            return launch.start_helper(__name__, servers_end.fileno(), job.preload, env), control


def _server_variables(env: dict[str, str]) -> dict[str, str]:
    """Drop relative folders from PYTHONPATH. They are inside the job's view, so are added after the fork."""
    filled = {name: value.replace("{python}", sys.executable) for name, value in env.items()}
    path = filled.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    return filled | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, path.split(os.pathsep)))}


def main() -> None:
    """Run a fork server until convcheck disconnects."""
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    with contextlib.suppress(OSError):  # convcheck removes it too, unless convcheck was killed
        os.rmdir(os.environ["TMPDIR"])
    os._exit(0)  # a normal exit would spend a second on tearing torch down


def _serve(control: socket.socket, modules: list[str]) -> None:
    gc.disable()
    importlib.import_module("convcheck.observe.caches").install()
    importlib.import_module("convcheck.observe.process").patch_libraries()
    _import_all(_ALWAYS_LOADED)
    before = set(sys.modules)
    # Some libraries write settings or a cache as they load, and the file guard does not cover this process.
    allowed = [tempfile.gettempdir(), "/dev", *library_caches(os.environ, os.getcwd())]
    with refusing_writes([os.path.realpath(folder) for folder in allowed]):
        failed = _import_all(modules)
    starter = functools.partial(run_in_place, find_torch_aliases(set(sys.modules) - before))
    gc.freeze()  # otherwise the first garbage collection in each fork would copy every memory page
    gc.enable()
    signal.signal(signal.SIGCHLD, lambda *_: _reap_children())
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                supervise(socket.socket(fileno=descriptors[0]), starter, failed)
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _reap_children() -> None:
    """Ignoring SIGCHLD would also prevent zombies, but then `time` would not count the jobs' CPU time."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _import_all(modules: Iterable[str]) -> dict[str, str]:
    """Import the modules, and return the error of each that fails. A job that needs one logs the traceback itself."""
    failed = {}
    for name in modules:
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            failed[name] = f"importing {name} outside the program's folder raised {type(error).__name__}: {error}"
    return failed
