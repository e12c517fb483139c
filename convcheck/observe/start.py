"""Puts the current process under the run's numerics settings, and under the observer."""

from __future__ import annotations

import atexit
import os
import sys
from pathlib import Path

import torch

from convcheck.observe import patches, private
from convcheck.observe.numerics import tf32
from convcheck.observe.numerics.determinism import make_repeatable
from convcheck.observe.numerics.kernels import Kernels
from convcheck.observe.numerics.memory import reuse_freed_memory
from convcheck.observe.numerics.twins import Twin
from convcheck.observe.observer import Observer
from convcheck.observe.wrapping import entry_point
from convcheck.trace import calls
from convcheck.trace.watch import RUN_VARIABLE, Numerics, Watch


def apply_numerics(numerics: Numerics) -> Kernels:
    reuse_freed_memory()
    make_repeatable(numerics.seed, numerics.deterministic)
    tf32.keep_cudnn_flag_readable()
    tf32.set_tf32(numerics.tf32 == "on")
    if numerics.tf32 != "on":
        tf32.switch_off_in_triton(overrule=numerics.tf32 == "never")
    twin = Twin(numerics.twin.format, numerics.twin.index) if numerics.twin else None
    return Kernels(numerics.native_half, twin, forbid_tf32=numerics.tf32 == "never")


@entry_point
def start() -> None:
    if torch.__version__ < "2.11":
        sys.exit(f"convcheck needs torch 2.11 or later, and {sys.executable} has torch {torch.__version__}.")
    folder = Path(os.environ[RUN_VARIABLE])
    watch = Watch.load(folder)
    for need in ("kernels", "twins") if watch.numerics.twin else ():
        if reason := private.explain_missing(need):
            sys.exit(f"convcheck cannot make twins under torch {torch.__version__}: {reason}. Use an earlier torch.")
    observer = Observer(watch, folder, apply_numerics(watch.numerics))
    patches.install(observer)
    calls.listen(observer)
    # A forked rank must make torch's thread pool anew. Left to itself, two of its threads race to, and one aborts.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(torch.get_num_threads()))
    atexit.register(observer.at_exit)
