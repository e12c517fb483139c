"""A process that has imported torch and other libraries, but not used them. It forks a keeper for each job."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import gc
import importlib
import os
import runpy
import signal
import socket
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder, SourceFileLoader
from types import FunctionType, ModuleType, TracebackType
from typing import Any, NoReturn

from convcheck.runner.forked_ranks import forks_its_ranks, is_torchrun, run_torchrun
from convcheck.runner.launch import python_arguments
from convcheck.runner.supervisor import execute, keep
from convcheck.sandbox.audit import refusing_writes
from convcheck.sandbox.policy import library_caches

_ALWAYS = ("torch", "torch._dynamo", "convcheck.observe.start")
_Namespace = dict[str, Any]
_Borrowed = list[tuple[_Namespace, str, _Namespace, str]]


def _load(modules: Iterable[str]) -> str:
    """Returns what went wrong first. A job that needs that module will fail with the whole story in its own log."""
    problems = []
    for name in modules:
        try:
            importlib.import_module(name)
        except (Exception, SystemExit) as error:
            problems.append(f"importing {name} outside the program's folder raised {type(error).__name__}: {error}")
    return next(iter(problems), "")


def _functions(modules: Iterable[str]) -> Iterator[tuple[_Namespace, str, int]]:
    for namespace in (getattr(sys.modules[name], "__dict__", {}) for name in modules):
        yield from ((namespace, key, id(x)) for key, x in list(namespace.items()) if type(x) is FunctionType)


def _borrowed(libraries: set[str]) -> _Borrowed:
    """Where they hold a function of torch's, as after `from torch.nn.utils import clip_grad_norm_`, and its homes."""
    of_torch = {name for name in sys.modules if name.partition(".")[0] == "torch"}
    homes = defaultdict(list)
    for namespace, key, identity in _functions(of_torch):
        homes[identity].append((namespace, key))
    return [(held, key, *home) for held, key, identity in _functions(libraries - of_torch) for home in homes[identity]]


def serve(control: socket.socket, modules: list[str]) -> None:
    gc.disable()
    importlib.import_module("convcheck.observe.process").patch_libraries()
    _load(_ALWAYS)
    before = set(sys.modules)
    # Some libraries write settings or a cache as they load, and no view guards this process.
    allowed = [tempfile.gettempdir(), "/dev", *library_caches(os.environ, os.getcwd())]
    with refusing_writes([os.path.realpath(folder) for folder in allowed]):
        problem = _load(modules)
    become = functools.partial(_interpret, _borrowed(set(sys.modules) - before))
    gc.freeze()  # or the first collection in each fork would copy every page
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        if os.fork() == 0:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                keep(socket.socket(fileno=descriptors[0]), become, not_preloaded=problem)
            finally:
                os._exit(0)
        os.close(descriptors[0])


def _interpret(borrowed: _Borrowed, process: dict[str, Any], is_rank: bool = False) -> NoReturn:
    """Does in this process what `python ARGUMENTS` would do in a new one. A rank is a fork of its torchrun."""
    arguments = python_arguments(process["argv"]) or execute(process)
    safe_path = arguments[0] == "-P"
    arguments = arguments[safe_path:]
    first = os.getcwd() if arguments[0] == "-m" else os.path.dirname(os.path.realpath(arguments[0]))
    listed = process["env"]["PYTHONPATH"].split(os.pathsep)[1:]  # after convcheck's own
    own = [*([] if safe_path else [first]), *map(os.path.abspath, listed)]
    if _hide_a_loaded_module([folder for folder in own if folder not in sys.path]):
        execute(process)
    servers_path = list(sys.path)
    sys.path[:] = [*own, *(folder for folder in sys.path if folder not in own)]
    os.environ.clear()
    os.environ.update(process["env"])
    tempfile.tempdir, sys.orig_argv = None, process["argv"]
    atexit._clear()
    code = 0
    try:
        importlib.import_module("torch").set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        if not is_rank:
            importlib.import_module("convcheck.observe.process").prepare()
        if forks_its_ranks(arguments):
            sys.path[:] = servers_path  # each rank adds its script's folder, and not this one
        else:
            _start_observer(borrowed)
        if is_torchrun(arguments):
            run_torchrun(arguments, functools.partial(_interpret, borrowed, is_rank=True))
        else:
            _run_main(arguments)
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException as error:
        # torch.distributed's hook marks each line with its rank.
        sys.excepthook(type(error), error, _from_the_program(error))
        code = 1
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)


def _hide_a_loaded_module(folders: list[str]) -> bool:
    """Such as a program's own `datasets.py`, which it must get in place of the library."""
    specs = (PathFinder.find_spec(name, folders) for name in list(sys.modules) if "." not in name)
    return any(spec and spec.origin and spec.name not in ("__main__", "convcheck") for spec in specs)


def _start_observer(borrowed: _Borrowed) -> None:
    """Had the libraries been imported after it, they would hold its wrappers."""
    importlib.import_module("convcheck.observe.start").start()
    for held, key, wrapper in [
        (held, key, home[name]) for held, key, home, name in borrowed if home[name] is not held[key]
    ]:
        held[key] = wrapper


def _run_main(arguments: list[str]) -> None:
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif os.path.isfile(arguments[0]) and arguments[0].endswith(".py"):
        # runpy would give `__file__` and `sys.argv[0]` one value. Python makes only the first absolute.
        sys.argv, path = arguments, os.path.join(os.getcwd(), arguments[0])
        loader = SourceFileLoader("__main__", path)
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def _from_the_program(error: BaseException) -> TracebackType | None:
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith((__file__, "<frozen")):
        entry = entry.tb_next
    return error.with_traceback(entry).__traceback__


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
    with contextlib.suppress(OSError):  # convcheck removes it too, unless it was killed
        os.rmdir(os.environ["TMPDIR"])
    os._exit(0)  # tearing torch down takes a second, for nothing
