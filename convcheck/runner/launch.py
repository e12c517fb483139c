"""Builds the commands and environments of a job's processes, and starts convcheck's own helper processes."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

from convcheck.runner.job import CannotStart, Job, Process, log_file
from convcheck.sandbox import uploads
from convcheck.sandbox.policy import SANDBOX_VARIABLE, cache_home
from convcheck.sandbox.scratch import NO_SPACE, Mailbox
from convcheck.trace.run_plan import GPUS_VARIABLE, RUN_VARIABLE, SCRATCH_VARIABLE

_PACKAGE_PARENT = str(Path(__file__).parents[2])
_BOOT = Path(__file__).parent.parent / "observe" / "boot"
_OWN_BIN = os.path.dirname(sys.executable)

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
    "PET_LOCAL_ADDR": "127.0.0.1",
}
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""Makes malloc ask for transparent huge pages. Without them, page faults take most of the time of a large copy."""
_DEFAULTS = {
    **HUGE_PAGES,
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


@contextlib.contextmanager
def on_full_disk(reason: str) -> Iterator[None]:
    """Convert a disk-full error into CannotStart with this reason."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_SPACE:
            raise CannotStart(reason) from None
        raise


def _base_environment() -> dict[str, str]:
    """Return the user's environment, with experiment trackers off and without convcheck's own variables."""
    cache = f"{cache_home(os.environ)}/convcheck"
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("CONVCHECK_")
        and name not in uploads.SERVER_RUN_VARIABLES
        and value != f"{cache}/matplotlib"
    }
    inductor = {"TORCHINDUCTOR_CACHE_DIR": f"{cache}/inductor"}
    return _DEFAULTS | inductor | inherited | uploads.OFFLINE


def build_stages(job: Job, folder: Path, scratch: Path, gpus: list[str], port: int) -> list[list[Process]]:
    """Create the job's scratch subfolders, and return the processes of each stage, one for each rank."""
    own, mailbox = scratch / "scratch", Mailbox(str(scratch)).folder
    for made in (own, scratch / "tmp", mailbox):
        made.mkdir()

    def expand(text: str) -> str:
        return text.replace("{scratch}", str(own)).replace("{python}", sys.executable)

    env = _base_environment()
    env["PATH"] = _search_path(env.get("PATH", os.defpath))
    env |= dict.fromkeys(THREAD_VARIABLES, str(job.threads))
    if not job.spans_nodes:
        # Concurrent runs must not collide on torchrun's default port.
        env = _LOOPBACK | env | {"PET_MASTER_PORT": str(port), "MASTER_PORT": str(port), "MASTER_ADDR": "127.0.0.1"}
        env |= {"TMPDIR": str(scratch / "tmp"), "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        if not gpus and any(name in env for name in ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")):
            env["HIP_VISIBLE_DEVICES"] = ""  # under ROCm, both override CUDA_VISIBLE_DEVICES
    env |= {name: expand(value) for name, value in job.env.items()}
    if not job.spans_nodes:
        env[GPUS_VARIABLE] = env["CUDA_VISIBLE_DEVICES"]
    env |= {RUN_VARIABLE: str(folder), SCRATCH_VARIABLE: str(own), SANDBOX_VARIABLE: str(scratch)}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_BOOT), env.get("PYTHONPATH")]))

    def process(command: list[str], rank: int) -> Process:
        argv = [expand(word) for word in command]
        ranked = {"RANK": str(rank)} if job.ranks > 1 else {}
        argv[0] = _find_program(argv[0], Path(job.cwd), env["PATH"])
        return Process(argv, env | ranked, str(log_file(mailbox, rank)))

    return [[process(command, rank) for rank in range(job.ranks)] for command in job.stages]


def _find_program(name: str, cwd: Path, path: str) -> str:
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
    """Return the user's PATH plus convcheck's bin folder, which goes first if the user's `python` has no torch."""
    python = shutil.which("python", path=path)
    if python and os.path.dirname(python) == _OWN_BIN:
        return path
    code = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    has_torch = python and subprocess.run([python, "-c", code], capture_output=True).returncode == 0
    return os.pathsep.join([path, _OWN_BIN] if has_torch else [_OWN_BIN, path])


def python_arguments(argv: list[str]) -> list[str] | None:
    """Return the command as arguments to convcheck's own interpreter, or None if a fork of it cannot run them."""
    folder, program = os.path.split(argv[0])
    if folder == _OWN_BIN and program == "torchrun":
        return ["-m", "torch.distributed.run", *argv[1:]]
    arguments = argv[2:] if argv[1:2] == ["-u"] else argv[1:]  # output is unbuffered anyway
    target = arguments[1:] if arguments[:1] == ["-P"] else arguments
    if folder != _OWN_BIN or not program.startswith("python") or not target:
        return None
    return arguments if target[0] == "-m" or not target[0].startswith("-") else None


def main_command(module: str, *flags: str) -> list[str]:
    """Return a command that calls `main()` in one of convcheck's modules, whether or not convcheck is installed."""
    code = f"import sys; sys.path.append({_PACKAGE_PARENT!r}); from {module} import main; main()"
    return [sys.executable, "-P", *flags, "-c", code]


def start_helper(
    module: str,
    connection: int,
    arguments: list[str],
    env: Mapping[str, str],
    cwd: str | None = None,
    log: IO[bytes] | int = subprocess.DEVNULL,
) -> subprocess.Popen[bytes]:
    """Start a supervisor, a fork server or Ray's driver. Its first argument is the descriptor `connection`."""
    return subprocess.Popen(
        [*main_command(module), str(connection), *arguments],
        cwd=cwd,
        env=env,
        pass_fds=[connection],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,  # Ctrl-C must reach only convcheck, which then ends the jobs in order
    )


def helper_environment(extra: Mapping[str, str]) -> dict[str, str]:
    """Return the environment of a process that forks jobs. Neither thread pools nor CUDA survive a fork."""
    return {**_base_environment(), **extra, **dict.fromkeys(THREAD_VARIABLES, "1"), "CUDA_VISIBLE_DEVICES": ""}
