"""Gives repeatable seeds to the random generators that would take theirs from the operating system.

Python, numpy and torch each ask for entropy in one place, and `_next_seed` answers there instead. A seed is a hash of
the process's rank, its position among its parent's children, the package that asks, and how often that package has
asked. So each generator has a stream of its own, and a library that only one of two runs uses changes no other seed.

`os.urandom`, `secrets`, `SystemRandom`, UUIDs and temporary names stay unpredictable. This module does not import torch
or numpy, because it is installed before the program's first line.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import hashlib
import itertools
import os
import random
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from convcheck.core.frames import is_installed, is_library_file
from convcheck.sandbox.importing import after_import

_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "LOCAL_RANK", "SLURM_PROCID")
"""Slurm's is last, because any other launcher may run inside a Slurm job."""
_LINEAGE = "CONVCHECK_LINEAGE"
"""Which child of which child this process is, such as `/_wrap:1/_worker_loop:0`. It is unset in the command itself."""
_NAMES_FILES = ("datasets.fingerprint",)
"""These modules draw the names of cache files. If a name repeated, a run would load an earlier run's stale data."""
_PROGRAM = ""

_counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
_run_seed = 0
_forks_keep_seeds = False


def install() -> None:
    """Seed the global generators of Python and numpy, and every generator that is created later without a seed."""
    random.seed(global_seed())
    _patch_random()
    _patch_on_import("numpy.random", _patch_numpy)
    _patch_on_import("multiprocessing.process", _patch_multiprocessing)
    _patch_on_import("subprocess", _patch_subprocess)
    _number_forks()


def set_run_seed(seed: int) -> None:
    """Change all seeds from now on, for a case that has `seeds:`."""
    global _run_seed
    _run_seed = seed


def global_seed() -> int:
    """Return the seed for the global generators. A program that sets none expects its ranks to draw different numbers.

    A first child starts as its parent does, so that rank 0 of `mp.spawn` builds the same model as a single process.
    """
    if all(child.endswith(":0") for child in os.environ.get(_LINEAGE, "").split("/")[1:]):
        return 1000 * _run_seed + _rank()
    return _hash("global", bits=32)


def _rank() -> int:
    return next((int(x) for name in _RANK_VARIABLES if (x := os.environ.get(name, "")).isdecimal()), 0)


def _hash(*key: object, bits: int) -> int:
    text = repr((_run_seed, _rank(), os.environ.get(_LINEAGE, ""), *key))
    return int.from_bytes(hashlib.shake_128(text.encode()).digest(bits // 8), "little")


def _next_seed(caller: str, bits: int) -> int:
    return _hash(caller, next(_counters[caller]), bits=bits)


def _find_caller(*through: str) -> str | None:
    """Name the package that is calling through these modules. Return None if it needs real entropy.

    All of the program's own files count as one package, so that moving a line changes no seed.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, *through):
        frame = frame.f_back
    module, file = str(frame.f_globals.get("__name__")), frame.f_code.co_filename
    package = module.partition(".")[0]
    if module in _NAMES_FILES or (package in sys.stdlib_module_names and is_library_file(file)):
        return None
    return package if is_installed(file) else _PROGRAM


# The places where libraries ask for entropy


def _patch_on_import(name: str, patch: Callable[[Any], None]) -> None:
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        after_import(name, patch)


def _patch_random() -> None:
    original = random.Random.seed

    @functools.wraps(original)
    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None and (caller := _find_caller("random")) is not None:
            a = _next_seed(caller, 128)
        original(self, a, version)

    random.Random.seed = seed  # type: ignore[method-assign]
    random.seed = vars(random)["_inst"].seed


def _patch_numpy(numpy_random: Any) -> None:
    """Patch `SeedSequence`, through which `default_rng`, `RandomState` and every bit generator get their entropy."""
    numpy_random.bit_generator.randbits = lambda bits: _next_seed(_find_caller() or _PROGRAM, bits)
    numpy_random.seed(global_seed())


def patch_torch_generator(generator_class: type) -> None:
    """Patch `torch.Generator.seed`, which `torch.seed` and `torch.cuda.seed` also call."""

    def seed(self: Any) -> int:
        value = _next_seed(_find_caller("torch.random") or _PROGRAM, 64)
        self.manual_seed(value)
        return value

    # A class that is defined in C refuses `setattr`, and a subclass would miss the generators that torch creates.
    gc.get_referents(vars(generator_class))[0]["seed"] = seed
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(generator_class))


# Child processes


def _name_child(kind: str) -> str:
    """Return the lineage of the next child. Each kind has its own count, so that a helper does not shift the ranks."""
    prefix = f"{os.environ.get(_LINEAGE, '')}/{kind}"
    return f"{prefix}:{next(_counters[prefix])}"


def _start_child(lineage: str, start: Callable[[], None]) -> None:
    own, os.environ[_LINEAGE] = os.environ.get(_LINEAGE, ""), lineage
    try:
        start()
    finally:
        os.environ[_LINEAGE] = own


def _patch_multiprocessing(module: Any) -> None:
    original = module.BaseProcess.start

    @functools.wraps(original)
    def start(self: Any) -> None:
        kind = getattr(getattr(self, "_target", None), "__name__", type(self).__name__)
        _start_child(_name_child(kind), lambda: original(self))

    module.BaseProcess.start = start


def _patch_subprocess(module: Any) -> None:
    """Number the processes that the program itself starts. Those of a launcher are told apart by their ranks."""
    original = module.Popen.__init__

    @functools.wraps(original)
    def start(self: Any, /, args: Any, *more: Any, **options: Any) -> None:
        if _find_caller("subprocess") != _PROGRAM:
            original(self, args, *more, **options)
            return
        lineage = _name_child("python" if "python" in str(args) or sys.executable in str(args) else "command")
        if options.get("env"):
            options["env"] = {**options["env"], _LINEAGE: lineage}
        _start_child(lineage, lambda: original(self, args, *more, **options))

    module.Popen.__init__ = start


def _number_forks() -> None:
    lineage = ""

    def before() -> None:
        nonlocal lineage
        lineage = "" if _forks_keep_seeds else _name_child("fork")

    def in_child() -> None:
        if _forks_keep_seeds:
            return
        os.environ[_LINEAGE] = lineage
        _counters.clear()
        random.seed(_hash("fork", bits=128))  # Python has just reseeded it from the operating system

    os.register_at_fork(before=before, after_in_child=in_child)


def fork_with_same_seeds() -> int:
    """Act as `os.fork`, but both processes go on to draw the numbers that this one would have drawn without it."""
    global _forks_keep_seeds
    state, _forks_keep_seeds = random.getstate(), True
    try:
        with warnings.catch_warnings(action="ignore"):  # Python 3.12 warns if the process has any other thread
            return os.fork()
    finally:
        _forks_keep_seeds = False
        random.setstate(state)
