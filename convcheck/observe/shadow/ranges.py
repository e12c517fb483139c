"""Finds the largest fp16 value that each operator of a step produces. They reach the host once, when the step ends."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from convcheck.observe.measure import fetch
from convcheck.observe.shadow.call import Call
from convcheck.observe.shadow.sites import Site, Sites
from convcheck.observe.tensors import is_plain
from convcheck.trace.shadow_events import Peak, Peaks

_MOST_PEAKS = 48
"""Of a step's forward, and of its backward."""
_NEVER_MASKED = ("mm", "addmm", "bmm", "mv", "addmv", "dot", "convolution", "sum", "cumsum")
"""In a forward, other operators may pass on an attention mask's -65,504, so only their positive values count."""


class Ranges:
    def __init__(self, sites: Sites) -> None:
        self.is_on = True
        self.has_seen_fp16 = False
        self._sites = sites
        self._peaks: dict[Site, torch.Tensor] = {}

    def concerns(self, call: Call) -> bool:
        """Whether it computes an activation or a gradient. What is done to gradients after backward is neither."""
        if not self.is_on or self._sites.phase not in ("forward", "backward", "after the step"):
            return False
        # Fresh memory holds no result yet, and neither does the output of a collective that is still running.
        if call.operator.namespace != "aten" or "empty" in call.name or "resize" in call.name:
            return False
        is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs)
        return bool(is_recorded or self._sites.modules or torch._C._current_autograd_node())

    def measure(self, call: Call, result: Any) -> None:
        for output in call.outputs(result):
            if output.dtype == torch.float16 and is_plain(output):
                low, peak = output.detach().aminmax()
                if call.family in _NEVER_MASKED or torch._C._current_autograd_node():
                    peak = peak.maximum(-low)
                site = self._sites.here(call.name)
                self._peaks[site] = peak.maximum(self._peaks[site].to(peak.device)) if site in self._peaks else peak

    def taken(self, step: int) -> Iterator[Peaks]:
        peaks, self._peaks = self._peaks, {}
        self.has_seen_fp16 |= bool(peaks)
        sizes = dict(zip(peaks, fetch(list(peaks.values())), strict=True))
        # An inf or a NaN has checks of its own.
        sites = sorted((site for site, size in sizes.items() if 0 < size < math.inf), key=lambda site: -sizes[site])

        def largest(in_backward: bool) -> list[Peak]:
            own = [site for site in sites if (site.place.phase == "backward") == in_backward]
            return [Peak(place=self._sites.named(site), size=sizes[site]) for site in own[:_MOST_PEAKS]]

        if sites:
            yield Peaks(step=step, activations=largest(in_backward=False), gradients=largest(in_backward=True))
