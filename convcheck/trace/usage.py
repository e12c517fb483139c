"""The time and memory that a run used, stored apart from its trace so that identical runs have identical traces."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

_USAGE_FILE, _GPU_FILE = "usage.json", "gpu-memory.json"


@dataclass(frozen=True)
class Usage:
    """The time and memory of the first rank."""

    step_seconds: float | None = None
    """The median time from the end of one step to the end of the next."""
    memory: int | None = None
    """The peak in bytes: GPU memory if the run used a GPU, and otherwise resident memory."""
    imports: list[str] = field(default_factory=list)
    """The large libraries that the program imported, in order."""
    processor: str = ""
    dependencies: dict[str, list[str]] = field(default_factory=dict)
    """For each of `imports`, the modules of other libraries that it loaded."""

    def save(self, folder: Path) -> None:
        (folder / _USAGE_FILE).write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Usage:
        """Return an empty record for a run that was killed before it could save one."""
        try:
            return cls(**json.loads((folder / _USAGE_FILE).read_bytes()))
        except (OSError, ValueError):
            return cls()


@dataclass(frozen=True)
class GpuMemory:
    """How much of its GPU a run used. The scheduler decides from this how many runs can share the GPU."""

    reserved: float = 0.0
    """The peak of torch's allocator, as a share of the card."""
    other: float = 0.0
    """The share used outside torch's allocator: by CUDA's context, other allocators and other processes."""
    refused: int = 0
    """The number of allocations that failed, whether or not the run survived them."""

    def larger(self, other: GpuMemory) -> GpuMemory:
        return GpuMemory(
            max(self.reserved, other.reserved), max(self.other, other.other), max(self.refused, other.refused)
        )

    def save(self, folder: Path) -> None:
        """Save the larger of these values and those from an earlier process of the same run."""
        merged = self.larger(self.load(folder) or GpuMemory())
        (folder / _GPU_FILE).write_text(json.dumps(asdict(merged)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> GpuMemory | None:
        try:
            return cls(**json.loads((folder / _GPU_FILE).read_text(encoding="utf-8")))
        except (OSError, ValueError):  # the run never got that far, or died in mid-write
            return None
