"""Facts about the whole run, which every step's event repeats: the kernels chosen, and what was overridden."""

from __future__ import annotations

from convcheck.numerics import private
from convcheck.numerics.blame import Probing
from convcheck.numerics.determinism import pin_convolution_algorithms
from convcheck.numerics.kernels import Kernels
from convcheck.observe.environment import compiled_graphs


class Notes:
    def __init__(self, kernels: Kernels) -> None:
        self.facts: dict[str, str | int] = {}
        self._kernels = kernels
        self._attention: set[str] = set()
        kernels.on_attention = self._attended
        if reason := private.why_not("kernels"):
            self.facts["kernels_unseen"] = reason

    def keep_benchmark_mode_off(self) -> None:
        if pin_convolution_algorithms():
            self.facts["benchmark_overridden"] = 1

    def current(self) -> dict[str, str | int]:
        self.facts.update(compiled_graphs())
        if self._kernels.overrode_tf32:
            self.facts["tf32_overridden"] = 1
        return self.facts

    def _attended(self, kernel: str, replaced: str | None) -> None:
        if not Probing.active:
            self._attention.add(kernel)
            self.facts["attention"] = " and ".join(sorted(self._attention))
            if replaced:
                self.facts["attention_replaced"] = replaced
