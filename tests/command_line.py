"""Runs the `convcheck` command for the tests, in the test's own folder."""

import contextlib
import io
import json
import os
import signal
import subprocess
import sys
import time
import warnings
from unittest import mock

import psutil
import pytest

from convcheck.cli import main


class Cli:
    """`cli("run", "smoke")` returns the exit code, and stdout and stderr together as `stdout`.

    By default the command runs in the test's process, which reuses the session's fork servers and saves several
    seconds. `cli.start`, and any Popen option such as `env=`, run it in a new process instead.
    """

    def __init__(self, folder):
        self.folder = folder
        self._has_started_a_process = False

    def __call__(self, *arguments, answer="", **options):
        if options:
            return self.finish(self.start(*arguments, **options), answer)
        argv, output = ["convcheck", *map(str, arguments)], io.StringIO()
        with (
            contextlib.chdir(self.folder),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
            mock.patch.multiple(sys, argv=argv, stdin=io.StringIO(answer)),
            mock.patch.dict(os.environ, _environment(), clear=True),
            warnings.catch_warnings(),
            _restoring_signal_handlers(),
            pytest.raises(SystemExit) as stop,
        ):
            main()
        return _completed(argv, stop.value.code, output.getvalue())

    def start(self, *arguments, env=None, **options):
        self._has_started_a_process = True
        command = [sys.executable, "-m", "convcheck", *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        marked = {**_environment(), "TEST_FOLDER": str(self.folder), **(env or {})}
        return subprocess.Popen(command, cwd=self.folder, env=marked, text=True, **pipes, **options)

    def finish(self, process, answer=""):
        output = process.communicate(answer, timeout=600)[0]
        return _completed(process.args, process.returncode, output)

    def results(self, out="convcheck-out"):
        """Return the cases in results.json, by name."""
        suites = json.loads((self.folder / out / "results.json").read_text())["suites"]
        return {case["name"]: case for suite in suites for case in suite["cases"]}

    def processes(self):
        """Return the live processes among those that `start` launched and their descendants."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_FOLDER") == str(self.folder):
                    found.append(process)
        return found

    def close(self):
        for process in self.processes() if self._has_started_a_process else ():
            process.kill()

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline, "the condition was never met"
            time.sleep(0.05)


def _environment():
    return {name: value for name, value in os.environ.items() if name != "CONVCHECK_DEBUG"} | {
        "CUDA_VISIBLE_DEVICES": ""
    }


def _completed(argv, code, output):
    assert not any(line.startswith("Traceback") for line in output.splitlines()), output
    return subprocess.CompletedProcess(argv, int(code), output)


@contextlib.contextmanager
def _restoring_signal_handlers():
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
