"""Compares the environments of two runs: library versions, device and so on."""

from __future__ import annotations

from dataclasses import dataclass

PROVENANCE = ("recorded", "commit", "convcheck")
"""The keys of a baseline's provenance that do not describe the environment."""
_CHOSEN_BY_PRECISION = ("attention",)
"""torch picks these kernels by dtype, so they can differ within one environment."""
# Other changes, such as the instruction set, the thread count or a kernel library, alter only the last bits.
_AFFECTS_DRAWS = ("torch", "torchvision", "numpy", "transformers", "lightning", "pytorch_lightning", "device", "gpu")


@dataclass(frozen=True)
class Change:
    name: str
    then: str
    now: str

    @property
    def affects_draws(self) -> bool:
        """Whether this change can make a program draw different random numbers."""
        return self.name in _AFFECTS_DRAWS


def changes(then: dict[str, str], now: dict[str, str]) -> list[Change]:
    """List the differences. A key that only one side has, such as a library that only it imported, is ignored."""
    both = (name for name in now if name in then and name not in PROVENANCE + _CHOSEN_BY_PRECISION)
    return [Change(name, then[name], now[name]) for name in both if then[name] != now[name]]
