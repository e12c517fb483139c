"""Facts about the whole run, which every step's event repeats: the kernels chosen, and what was overridden."""

from __future__ import annotations

from convcheck.observe.environment import compiled_graphs
from convcheck.observe.numerics import private
from convcheck.observe.numerics.attention import Attended
from convcheck.observe.numerics.blame import Probing
from convcheck.observe.numerics.determinism import pin_convolution_algorithms
from convcheck.observe.numerics.kernels import Kernels


class Notes:
    def __init__(self, kernels: Kernels) -> None:
        self.facts: dict[str, str | int] = {}
        self._kernels = kernels
        self._attention: dict[str, set[str]] = {"attention": set(), "attention_dropout": set()}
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
        if self._kernels.ran_rnn_in_fp16:
            self.facts["rnn_in_fp16"] = 1
        return self.facts

    def _attended(self, attended: Attended) -> None:
        if Probing.active:
            return
        self._list("attention", attended.kernel)
        if attended.drew:
            self._list("attention_dropout", attended.kernel)
        if attended.replaced:
            self.facts["attention_replaced"] = attended.replaced

    def _list(self, fact: str, kernel: str) -> None:
        self._attention[fact].add(kernel)
        self.facts[fact] = " and ".join(sorted(self._attention[fact]))
