"""The programs in labels.json, and the rule that labels each as harmed by its number format or not."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

FILE = Path(__file__).with_name("labels.json")
SHARE_OF_LOSS = 0.02
SHARE_OF_FALL = 1e-4
"""A loss that has fallen ten-thousandfold has converged, even if fp32's falls further."""


@dataclass(frozen=True)
class Program:
    name: str
    kind: str
    split: str
    """Either "tuning" or "held-out"."""
    precision: str
    from_checkpoint: bool
    first_loss: float
    """In fp32, as a mean over the seeds."""
    final_fp32: list[float]
    """For each seed, the mean loss of the last tenth of a long run."""
    final_mixed: list[float]
    """The same in the program's precision."""

    @property
    def tolerance(self) -> float:
        final = fmean(self.final_fp32)
        fall = abs(self.first_loss - final)
        size = final if final > 0 else fall  # a percentage of a loss that can be negative is meaningless
        spread = max(self.final_fp32) - min(self.final_fp32)
        return max(SHARE_OF_LOSS * size, SHARE_OF_FALL * fall, spread)

    @property
    def harmed(self) -> bool:
        """Whether the final loss exceeds fp32's by more than the tolerance for every seed. A NaN counts as worse."""
        pairs = zip(self.final_fp32, self.final_mixed, strict=True)
        return not any(mixed - fp32 <= self.tolerance for fp32, mixed in pairs)


def load() -> dict[str, Program]:
    rows = json.loads(FILE.read_bytes())
    return {row["name"]: Program(**{key: x for key, x in row.items() if key != "harmed"}) for row in rows}


def save(programs: dict[str, Program]) -> None:
    """Write one line for each program. `harmed` is only for human readers, and `load` ignores it."""
    lines = [json.dumps(asdict(program) | {"harmed": program.harmed}) for program in programs.values()]
    FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n", encoding="utf-8")
