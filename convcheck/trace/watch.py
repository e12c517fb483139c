"""What the observer is asked to do in one run. It travels as a file in the run's folder."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

RUN_VARIABLE = "CONVCHECK_RUN"
SCRATCH_VARIABLE = "CONVCHECK_SCRATCH"
VIEW_VARIABLE = "CONVCHECK_VIEW"
INTERCEPTED_VARIABLE = "CONVCHECK_INTERCEPTED"
FILES_LOG = "files.jsonl"

# Half the gap between neighbouring numbers, relative to their size.
ROUNDOFF = {"fp32": 2.0**-24, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8}

# A gradient underflows when it loses more than this share, and this many times what rounding alone changes.
UNDERFLOW_LIMIT = 0.01
UNDERFLOW_OVER_ROUNDING = 4.0


@dataclass(frozen=True)
class Watch:
    steps: int
    seed: int = 0
    """Added to every seed that the program sets."""
    tf32: str = "off"
    """At start-up TF32 is switched "on" or "off". With "never", the program cannot switch it back on."""
    native_half: bool = False
    deterministic: bool = True
    twin_format: str | None = None
    twin_index: int = 0
    probe_steps: list[int] = field(default_factory=list)
    replay: list[dict[str, Any]] = field(default_factory=list)
    """For each step to imitate: its `optimizer` and `step`, and any of `skipped`, `groups`, `clips`, `frozen`."""
    plain: bool = False
    """A disposable rerun, with torch.compile and activation checkpointing off so that every probe can run."""
    compile_modules: bool = False
    """In a plain rerun, module replay compiles single modules as the program would have compiled the whole."""
    fp32: bool = False
    """A disposable rerun, with autocast and GradScaler switched off."""
    origin_step: int | None = None
    """The step at which every operator is watched for the first inf or NaN."""
    measure_gpu_memory: bool = False
    """So that later runs can share the GPU."""
    plant: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        (folder / "watch.json").write_text(json.dumps(asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Watch:
        return cls(**json.loads((folder / "watch.json").read_text(encoding="utf-8")))
