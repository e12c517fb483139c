"""A job, which is one observed run of a training program, and the record of how it ended."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from convcheck.core.secrets import Secrets
from convcheck.sandbox.journal import Changes
from convcheck.trace.run_plan import RunPlan

if TYPE_CHECKING:  # the fork server imports this module, and must not load pydantic
    from convcheck.trace.reader import Trace

_SALT = os.urandom(16)


@dataclass(frozen=True)
class Job:
    stages: list[list[str]]
    """Commands that run one after another and add to one trace."""
    cwd: str
    run_plan: RunPlan
    env: dict[str, str] = field(default_factory=dict)
    writable: list[str] = field(default_factory=list)
    """The paths where the program's writes are real. They may be relative to `cwd`."""
    is_command: bool = False
    """Whether the job runs the user's own program, and not the built-in trainer."""
    ranks: int = 1
    """The number of processes that convcheck itself starts for each stage."""
    cores: int = 1
    gpus: int = 0
    threads: int = 1
    timeout: float = 1800.0
    spans_nodes: bool = False
    """Whether the command starts ranks on other machines. Those machines need the job's folders at the same paths."""
    may_fork: bool = False
    """Whether the job may start from a fork server instead of a new interpreter."""
    preload: list[str] = field(default_factory=list)
    """The modules that the fork server imports, besides torch."""
    attempt: int = 0
    """Distinguishes runs that are repeated on purpose, which would otherwise share one cached result."""
    cost: float = 1.0
    """An estimate of the job's duration, relative to other jobs. The longest start first."""
    group: str = ""
    """Jobs of one group are assumed to need about the same GPU memory."""
    gpu_share: float = 1.0
    """The fraction of each GPU that is reserved for the job."""

    @cached_property
    def secrets(self) -> Secrets:
        return Secrets([os.environ, self.env], self.stages)

    @property
    def key(self) -> str:
        """A hash that is equal for jobs that would give the same trace."""
        identity = json.dumps({**asdict(self), "cost": None, "group": None, "gpu_share": None}, sort_keys=True)
        # The key appears in folder names, and a weak secret could be guessed from an unsalted hash.
        given = json.dumps([self.stages, self.env])
        salt = _SALT if self.secrets.hidden(given) != given else b""
        return hashlib.sha256(salt + identity.encode()).hexdigest()[:12]


class Process(NamedTuple):
    """One process of a job, ready to start."""

    argv: list[str]
    env: dict[str, str]
    log: str = ""


class CannotStart(Exception):
    """A job cannot be started. The argument is the reason, written to follow "could not be started:"."""


class Cancelled(Exception):
    """convcheck was interrupted before the job finished."""


@dataclass(frozen=True)
class Ending:
    """How a job ended."""

    status: Literal["finished", "stopped", "crashed", "timeout", "unstarted", "lost", "cancelled"]
    """A run is "stopped" if convcheck ended it because its verdict was certain, and "lost" if its supervisor or its Ray
    node died.
    """
    seconds: float = 0.0
    code: int = 0
    rank: int = 0
    """The rank that exited with `code`, if the job crashed."""
    detail: str = ""
    """The reason, if the job was unstarted or lost."""
    changes: Changes = field(default_factory=Changes)
    can_fork: bool = False
    """Whether a fork server could run this command on this machine."""
    not_preloaded: str = ""
    """Why the modules that `preload:` names could not be preloaded, or "" if there was no such problem."""
    failed_imports: dict[str, str] = field(default_factory=dict)
    """The error of each module that the fork server could not import."""

    @staticmethod
    def from_error(error: Cancelled | CannotStart | OSError, folder: Path) -> Ending:
        """Return the ending of a job that raised this error before it started."""
        if isinstance(error, Cancelled):
            return Ending("cancelled")
        detail = f"{error.strerror} ({error.filename or folder})." if isinstance(error, OSError) else str(error)
        return Ending("unstarted", detail=detail)


@dataclass(frozen=True)
class Run:
    """A job that has ended, with the trace of each rank."""

    job: Job
    folder: Path
    ending: Ending
    ranks: list[Trace]


class Executor(Protocol):
    """A place where jobs run: this machine or a Ray cluster."""

    slots: int
    """How many jobs can run at once."""

    def run(self, job: Job, folder: Path) -> Ending:
        """Wait for free cores and GPUs, run the job, and leave its traces and logs in the folder. Thread-safe."""

    def close(self) -> None:
        """End every job, running or waiting."""


def log_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.log"
