"""How much of its GPU a run took. It has a file of its own, since it differs between runs whose traces do not."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

_FILE = "gpu-memory.json"


@dataclass(frozen=True)
class GpuMemory:
    reserved: float = 0.0
    """The peak of torch's allocator, as a share of the card."""
    other: float = 0.0
    """All else that was in use: CUDA's context, other allocators, other processes."""
    refused: int = 0
    """Allocations that failed, whether or not the run survived them."""

    def larger(self, other: GpuMemory) -> GpuMemory:
        return GpuMemory(
            max(self.reserved, other.reserved), max(self.other, other.other), max(self.refused, other.refused)
        )

    def save(self, folder: Path) -> None:
        """Adds to what an earlier process of the same run has saved."""
        merged = self.larger(self.load(folder) or GpuMemory())
        (folder / _FILE).write_text(json.dumps(asdict(merged)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> GpuMemory | None:
        try:
            return cls(**json.loads((folder / _FILE).read_text(encoding="utf-8")))
        except (OSError, ValueError):  # the run never got that far, or died in mid-write
            return None
