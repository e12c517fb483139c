"""The commands and environments of a job's processes on this machine."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from convcheck.runner.job import Job, log_file
from convcheck.sandbox import uploads
from convcheck.sandbox.actions import NO_SPACE
from convcheck.sandbox.mailbox import Mailbox
from convcheck.sandbox.policy import SANDBOX_VARIABLE, cache_home
from convcheck.trace.watch import RUN_VARIABLE, SCRATCH_VARIABLE

_BOOT = Path(__file__).parent.parent / "observe" / "boot"
_OWN_BIN = os.path.dirname(sys.executable)

_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
    "PET_LOCAL_ADDR": "127.0.0.1",
}
_DEFAULTS = {
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


class CannotStart(Exception):
    pass


@contextlib.contextmanager
def on_full_disk(reason: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in NO_SPACE:
            raise CannotStart(reason) from None
        raise


def base_environment() -> dict[str, str]:
    cache = f"{cache_home(os.environ)}/convcheck"
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("CONVCHECK_") and name not in uploads.OF_A_SERVER and value != f"{cache}/matplotlib"
    }
    inductor = {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor"}
    return _DEFAULTS | inductor | inherited | uploads.OFFLINE


def stages(job: Job, folder: Path, scratch: Path, gpus: list[str], port: int) -> list[list[dict[str, Any]]]:
    own, mailbox = scratch / "scratch", Mailbox(str(scratch)).folder
    for made in (own, scratch / "tmp", mailbox):
        made.mkdir()

    def filled(text: str) -> str:
        return text.replace("{scratch}", str(own)).replace("{python}", sys.executable)

    env = base_environment()
    env["PATH"] = _search_path(env.get("PATH", os.defpath))
    env |= {name: str(job.threads) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")}
    if not job.spans_nodes:
        # Runs side by side must not meet at torchrun's default port.
        env = _LOOPBACK | env | {"PET_MASTER_PORT": str(port), "MASTER_PORT": str(port), "MASTER_ADDR": "127.0.0.1"}
        env |= {"TMPDIR": str(scratch / "tmp"), "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
    env |= {name: filled(value) for name, value in job.env.items()}
    env |= {RUN_VARIABLE: str(folder), SCRATCH_VARIABLE: str(own), SANDBOX_VARIABLE: str(scratch)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOT), env.get("PYTHONPATH")]))

    def process(command: list[str], rank: int) -> dict[str, Any]:
        argv = [filled(word) for word in command]
        ranked = {"RANK": str(rank)} if job.ranks > 1 else {}
        argv[0] = _program(argv[0], Path(job.cwd), env["PATH"])
        return {"argv": argv, "env": env | ranked, "log": str(log_file(mailbox, rank))}

    return [[process(command, rank) for rank in range(job.ranks)] for command in job.stages]


def _program(name: str, cwd: Path, path: str) -> str:
    name = os.path.expanduser(name)
    if os.sep not in name:
        if found := shutil.which(name, path=path):
            return os.path.abspath(found)
        hint = f" Write `python {name}` or `./{name}`." if (cwd / name).exists() else ""
        raise CannotStart(f"there is no program `{name}` on PATH.{hint}")
    if not (cwd / name).is_file():
        raise CannotStart(f"there is no file `{name}` in {cwd}.")
    if not os.access(cwd / name, os.X_OK):
        raise CannotStart(f"`{name}` is not executable. Run `chmod +x` on it, or name its interpreter first.")
    return name


@functools.cache
def _search_path(path: str) -> str:
    """The user's PATH, with convcheck's own environment in front when the `python` on it has no torch."""
    python = shutil.which("python", path=path)
    if python and os.path.dirname(python) == _OWN_BIN:
        return path
    question = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    has_torch = python and subprocess.run([python, "-c", question], capture_output=True).returncode == 0
    return os.pathsep.join([path, _OWN_BIN] if has_torch else [_OWN_BIN, path])


def python_arguments(argv: list[str]) -> list[str] | None:
    """What a fork of convcheck's interpreter must run for this command. None if no fork could."""
    folder, program = os.path.split(argv[0])
    if folder == _OWN_BIN and program == "torchrun":
        return ["-m", "torch.distributed.run", *argv[1:]]
    arguments = argv[2:] if argv[1:2] == ["-u"] else argv[1:]  # output is unbuffered anyway
    if folder != _OWN_BIN or not program.startswith("python") or not arguments:
        return None
    return arguments if arguments[0] in ("-m", "-P") or not arguments[0].startswith("-") else None
