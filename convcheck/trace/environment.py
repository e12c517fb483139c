"""How one environment differs from another."""

from __future__ import annotations

from dataclasses import dataclass

PROVENANCE = ("recorded", "commit", "convcheck")
"""What a baseline holds beside its environment."""
_CHOSEN = ("attention",)
"""torch chooses these by the precision, so they differ in one environment."""
# An instruction set, a thread count or a kernel library moves only the last bit.
_AFFECTS_DRAWS = ("torch", "torchvision", "numpy", "transformers", "lightning", "pytorch_lightning", "device", "gpu")


@dataclass(frozen=True)
class Change:
    name: str
    then: str
    now: str

    @property
    def affects_draws(self) -> bool:
        """Whether it can make a program draw other random numbers."""
        return self.name in _AFFECTS_DRAWS


def changes(then: dict[str, str], now: dict[str, str]) -> list[Change]:
    """Lists what differs. What only one side names, such as a library that only one run imported, is no change."""
    both = (name for name in now if name in then and name not in PROVENANCE + _CHOSEN)
    return [Change(name, then[name], now[name]) for name in both if then[name] != now[name]]
