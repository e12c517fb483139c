"""One watched run of a training program, and how it ended."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from convcheck.core.secrets import Secrets
from convcheck.sandbox.changes import Changes
from convcheck.trace.watch import Watch

if TYPE_CHECKING:  # the fork server imports this module, and must not load pydantic
    from convcheck.trace.reader import Trace

_SALT = os.urandom(16)


@dataclass(frozen=True)
class Job:
    stages: list[list[str]]
    """Commands that run one after another and add to one trace."""
    cwd: str
    watch: Watch
    env: dict[str, str] = field(default_factory=dict)
    writable: list[str] = field(default_factory=list)
    """Paths outside its private view, where its writes are real. They may be relative to `cwd`."""
    is_command: bool = False
    """Whether it is the user's own program, and not the built-in trainer."""
    ranks: int = 1
    """Processes that convcheck starts for each stage."""
    cores: int = 1
    gpus: int = 0
    threads: int = 1
    timeout: float = 1800.0
    spans_nodes: bool = False
    """Its command starts ranks on other machines, which see its folder at the same path, and has its own rendezvous."""
    may_fork: bool = False
    preload: list[str] = field(default_factory=list)
    """What is imported before the fork, besides torch."""
    attempt: int = 0
    """Sets apart a run that is repeated on purpose."""
    cost: float = 1.0
    """A guess at its length relative to other jobs. The longest start first."""
    group: str = ""
    """Jobs of one group are taken to need about as much GPU memory."""
    gpu_share: float = 1.0
    """How much of each of its GPUs is set aside for it."""

    @cached_property
    def secrets(self) -> Secrets:
        return Secrets([os.environ, self.env], self.stages)

    @property
    def key(self) -> str:
        """Equal for jobs that would give the same trace."""
        identity = json.dumps({**asdict(self), "cost": None, "group": None, "gpu_share": None}, sort_keys=True)
        # Folders are named by it, and a weak secret could be guessed from a plain hash.
        given = json.dumps([self.stages, self.env])
        salt = _SALT if self.secrets.hidden(given) != given else b""
        return hashlib.sha256(salt + identity.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Ending:
    status: Literal["finished", "stopped", "crashed", "timeout", "unstarted", "lost", "cancelled"]
    seconds: float = 0.0
    code: int = 0
    rank: int = 0
    detail: str = ""
    changes: Changes = field(default_factory=Changes)
    can_fork: bool = False
    """Whether its command is one that a fork could run here."""
    not_preloaded: str = ""
    """Why it had to import by itself what it was meant to find imported."""


class Cancelled(Exception):
    """convcheck was interrupted before the job finished."""


@dataclass(frozen=True)
class Run:
    job: Job
    folder: Path
    ending: Ending
    ranks: list[Trace]


class Executor(Protocol):
    slots: int
    """How many jobs can run at once."""

    def run(self, job: Job, folder: Path) -> Ending:
        """Waits for room, runs the job, and leaves its traces and logs in the folder. Safe from any thread."""

    def close(self) -> None:
        """Ends every job, running or waiting."""


def log_file(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.log"
