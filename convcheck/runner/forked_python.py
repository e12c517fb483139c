"""Runs a Python command inside a fork of the fork server, imitating a new interpreter.

A forked torchrun also starts its ranks as forks, so that they do not import torch again.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import importlib
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from types import FunctionType, ModuleType, TracebackType
from typing import IO, Any, NamedTuple, NoReturn

import psutil

from convcheck.runner.job import Process
from convcheck.runner.launch import python_arguments
from convcheck.runner.supervisor import Starter, execute

_TORCHRUN = "torch.distributed.run"
_SUBPROCESS_HANDLER = "torch.distributed.elastic.multiprocessing.subprocess_handler.subprocess_handler"


class Global(NamedTuple):
    """A global variable of a module."""

    namespace: dict[str, Any]
    name: str


Aliases = list[tuple[Global, Global]]
"""Pairs of a library's global that holds one of torch's functions, and torch's own global for that function."""


def find_torch_aliases(libraries: set[str]) -> Aliases:
    """Find where these libraries hold a function of torch's, as after `from torch.nn.utils import clip_grad_norm_`."""
    torch_modules = {name for name in sys.modules if name.partition(".")[0] == "torch"}
    originals = defaultdict(list)
    for original, function in _list_functions(torch_modules):
        originals[function].append(original)
    candidates = _list_functions(libraries - torch_modules)
    return [(alias, original) for alias, function in candidates for original in originals[function]]


def _list_functions(modules: Iterable[str]) -> Iterator[tuple[Global, FunctionType]]:
    for module in modules:
        namespace = getattr(sys.modules[module], "__dict__", {})
        for name, value in list(namespace.items()):
            if type(value) is FunctionType:
                yield Global(namespace, name), value


def run_in_place(aliases: Aliases, process: Process, is_rank: bool = False) -> NoReturn:
    """Run the command in this process, as a new interpreter would. `is_rank` is True in a fork of torchrun."""
    arguments = python_arguments(process.argv) or execute(process)
    safe_path = arguments[0] == "-P"
    arguments = arguments[safe_path:]

    # As Python does, put the script's folder and PYTHONPATH in front of the installed packages.
    script_folder = os.getcwd() if arguments[0] == "-m" else os.path.dirname(os.path.realpath(arguments[0]))
    listed = process.env["PYTHONPATH"].split(os.pathsep)[1:]  # the first entry is convcheck's own
    own = [*([] if safe_path else [script_folder]), *map(os.path.abspath, listed)]
    if _shadows_loaded_module([folder for folder in own if folder not in sys.path]):
        execute(process)
    servers_path = list(sys.path)
    sys.path[:] = [*own, *(folder for folder in sys.path if folder not in own)]

    os.environ.clear()
    os.environ.update(process.env)
    tempfile.tempdir, sys.orig_argv = None, process.argv
    atexit._clear()
    code = 0
    try:
        importlib.import_module("torch").set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        if not is_rank:
            importlib.import_module("convcheck.observe.process").prepare()
        if _can_fork_ranks(arguments):
            sys.path[:] = servers_path  # each rank will add its own script's folder, and must not inherit torchrun's
        else:
            _start_observer(aliases)
        if _is_torchrun(arguments):
            _run_torchrun(arguments, functools.partial(run_in_place, aliases, is_rank=True))
        else:
            _run_main(arguments)
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException as error:
        # torch.distributed installs an excepthook that prefixes each line with the rank.
        sys.excepthook(type(error), error, _program_traceback(error))
        code = 1

    # Shut down as the interpreter would, but without the slow teardown of its modules.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)


def _shadows_loaded_module(folders: list[str]) -> bool:
    """Whether the folders hold a module that must replace a preloaded one, such as the program's own `datasets.py`."""
    specs = (PathFinder.find_spec(name, folders) for name in list(sys.modules) if "." not in name)
    return any(spec and spec.origin and spec.name not in ("__main__", "convcheck") for spec in specs)


def _start_observer(aliases: Aliases) -> None:
    """Start the observer, and point the libraries' aliases at its wrappers, as if they were imported after it."""
    importlib.import_module("convcheck.observe.start").start()
    # Read every alias before setting any: torch may export a function under two names, of which only one is wrapped.
    current = [(alias, alias.namespace[alias.name], own.namespace[own.name]) for alias, own in aliases]
    for alias, function, wrapper in current:
        if wrapper is not function:
            alias.namespace[alias.name] = wrapper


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


def _program_traceback(error: BaseException) -> TracebackType | None:
    """Return the traceback without the frames that started the program."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith((__file__, "<frozen")):
        entry = entry.tb_next
    return error.with_traceback(entry).__traceback__


def _is_torchrun(arguments: list[str]) -> bool:
    return arguments[:2] == ["-m", _TORCHRUN]


def _can_fork_ranks(arguments: list[str]) -> bool:
    """False for `torchrun --run-path`, which starts ranks in a way that needs the observer in torchrun itself."""
    return _is_torchrun(arguments) and not importlib.import_module(_TORCHRUN).parse_args(arguments[2:]).run_path


def _run_torchrun(arguments: list[str], starter: Starter) -> None:
    torchrun = importlib.import_module(_TORCHRUN)
    # If a torch release moves this module, ranks start as new processes, which is only slower.
    if handler := sys.modules.get(_SUBPROCESS_HANDLER):
        vars(handler)["Popen"] = functools.partial(_start_rank, starter)
    torchrun.main(arguments[2:])


def _start_rank(starter: Starter, args: Sequence[str], **options: Any) -> subprocess.Popen[bytes] | _ForkedRank:
    if python_arguments(list(args)) is None:
        return subprocess.Popen(args, **options)
    if not (pid := os.fork()):
        _become_rank(starter, Process(list(args), options["env"]), options["stdout"], options["stderr"])
    return _ForkedRank(pid)


def _become_rank(starter: Starter, process: Process, *streams: IO[str] | None) -> NoReturn:
    try:
        os.setsid()  # torchrun ends a rank by its process group
        for descriptor, stream in enumerate(streams, 1):
            if stream:
                os.dup2(stream.fileno(), descriptor)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        starter(process)
    except BaseException:
        traceback.print_exc()
    os._exit(127)


class _ForkedRank:
    """A forked rank, with the part of `subprocess.Popen`'s interface that torchrun uses."""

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
