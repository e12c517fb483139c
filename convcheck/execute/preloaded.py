"""A process that has imported torch but not used it. It forks a keeper for each job, which saves seconds a run."""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import os
import runpy
import signal
import socket
import sys
import tempfile
import threading
import traceback
from typing import Any, NoReturn

from convcheck.execute.keeper import keep

_MODULES = ("torch", "torch._dynamo", "torchvision", "convcheck.train.loop", "convcheck.observe.start")


def serve(control: socket.socket) -> None:
    gc.disable()
    for name in _MODULES:
        with contextlib.suppress(Exception):  # the job that needs it will fail with the reason in its own log
            importlib.import_module(name)
    gc.freeze()  # or the first collection in each fork would copy every page
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                keep(socket.socket(fileno=descriptors[0]), _interpret)
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _interpret(process: dict[str, Any]) -> NoReturn:
    """Does in this process what `python ARGUMENTS` would do in a new one."""
    os.environ.clear()
    os.environ.update(process["env"])
    tempfile.tempdir = None
    atexit._clear()
    code = 0
    try:
        importlib.import_module("torch").set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        importlib.import_module("convcheck.observe.process").prepare()
        importlib.import_module("convcheck.observe.start").start()
        _run_main(process["argv"][1:])
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
        code = 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)


def _run_main(arguments: list[str]) -> None:
    safe_path = arguments[0] == "-P"
    arguments = arguments[safe_path:]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path[:0] = [] if safe_path else [os.getcwd()]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
    os._exit(0)  # tearing torch down takes a second, for nothing
