"""Where a run's writes are real. Everywhere else they go to its private view, or are refused."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

SANDBOX_VARIABLE = "CONVCHECK_SANDBOX"
"""The environment variable that names the run's scratch folder, which holds its view, policy and journal."""
KERNEL_FOLDERS = ("/dev", "/proc", "/sys")

_HF_CACHE_VARIABLES = (
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "TRANSFORMERS_CACHE",
    "HF_XET_CACHE",
    "HF_DATASETS_CACHE",
    "HF_ASSETS_CACHE",
    "HF_MODULES_CACHE",
)
_COMPILE_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")


class Level(NamedTuple):
    """The features of Linux that this machine allows the file guard to use."""

    overlays: bool = False
    interception: bool = False

    @property
    def is_python_only(self) -> bool:
        return not self.overlays and not self.interception


@dataclass(frozen=True)
class Policy:
    """The places where one run may really write. Every path is absolute and free of symbolic links."""

    scratch: str
    overlays: bool
    interception: bool
    own: list[str]
    """Folders that convcheck made for this run."""
    writable: list[str]
    """The paths that the user gave with `--writable` or `writable:`."""
    caches: list[str]
    """The download and compile caches of libraries."""
    temporary: dict[str, list[str]]
    """Shared temporary folders such as /dev/shm, each with the names that it held when the run began.

    Existing entries are guarded. New entries are written to the real folder, and are removed when the run ends.
    """
    supervisor: int
    """The pid of the process that starts the job's commands, and discards the view when they have ended."""
    read_only: list[str] = field(default_factory=list)
    """The file systems that no overlay could cover. The list is filled in while the view is built."""

    @property
    def level(self) -> Level:
        return Level(self.overlays, self.interception)

    @property
    def view(self) -> str:
        return view_in(self.scratch)

    @cached_property
    def areas(self) -> list[str]:
        """The outermost files and folders in which every write is real."""
        return outermost([*self.own, *self.writable, *self.caches])

    def area_of(self, path: str) -> str | None:
        return next((area for area in self.areas if is_within(path, area)), None)

    def new_temporary(self, path: str) -> str | None:
        """Return the entry of a shared temporary folder that contains the path, if that entry is new in this run."""
        for folder, existing in self.temporary.items():
            if path.startswith(f"{folder}/") and (name := path[len(folder) + 1 :].partition("/")[0]) not in existing:
                return f"{folder}/{name}"
        return None

    def is_real(self, path: str) -> bool:
        """Whether a write to the path goes to the real file system."""
        if f"{path}/".startswith(self._area_prefixes) or path in self.temporary or self.new_temporary(path):
            return True
        return f"{path}/".startswith(self._kernel_prefixes) and not path.startswith("/dev/shm/")

    def save(self) -> None:
        Path(self.scratch, "policy.json").write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, scratch: str) -> Policy:
        return cls(**json.loads(Path(scratch, "policy.json").read_text(encoding="utf-8")))

    @cached_property
    def _area_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{area.rstrip('/')}/" for area in self.areas)

    @cached_property
    def _kernel_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{folder}/" for folder in KERNEL_FOLDERS)


def view_in(scratch: str) -> str:
    return f"{scratch}/view"


def cache_home(env: Mapping[str, str]) -> str:
    return env.get("XDG_CACHE_HOME") or f"{_home(env)}/.cache"


def library_caches(env: Mapping[str, str], cwd: str) -> list[str]:
    """Return the download and compile caches of well-known libraries, as those libraries would find them."""
    home, cache = _home(env), cache_home(env)
    hugging_face = env.get("HF_HOME") or f"{cache}/huggingface"
    torch = env.get("TORCH_HOME") or f"{cache}/torch"
    paths = [
        *(f"{hugging_face}/{name}" for name in ("hub", "xet", "datasets", "assets", "modules")),
        f"{torch}/hub",
        f"{cache}/torch/kernels",
        f"{cache}/torch_extensions",
        f"{env.get('TRITON_HOME') or home}/.triton",
        f"{home}/.nv/ComputeCache",
        f"{cache}/convcheck",
        *(env[name] for name in (*_HF_CACHE_VARIABLES, *_COMPILE_CACHE_VARIABLES) if env.get(name)),
    ]
    caches = (os.path.realpath(os.path.join(cwd, os.path.expanduser(path))) for path in paths)
    # A variable that points at the project or the home folder must not switch the guard off there.
    return [path for path in caches if not is_within(cwd, path) and not is_within(os.path.realpath(home), path)]


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def outermost(paths: list[str]) -> list[str]:
    return sorted({path for path in paths if not any(path != other and is_within(path, other) for other in paths)})


def _home(env: Mapping[str, str]) -> str:
    return env.get("HOME") or os.path.expanduser("~")
