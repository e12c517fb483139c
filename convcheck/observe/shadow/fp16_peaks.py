"""Finds the largest fp16 value that each operator produces, to show how close a program comes to overflowing.

The values stay on their device until the step ends, and then reach the host in one transfer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from convcheck.observe.dispatch_mode import OperatorCall
from convcheck.observe.graph import Site, SiteMap, running_node
from convcheck.observe.measure import fetch
from convcheck.observe.tensors import is_plain
from convcheck.trace.shadow_events import Peak, Peaks

_MAX_REPORTED_PEAKS = 48
"""The limit applies separately to the forward pass and the backward pass of each step."""
_NEVER_MASKED = ("mm", "addmm", "bmm", "mv", "addmv", "dot", "convolution", "sum", "cumsum")
"""Negative outputs count only for these forward operators. Others may pass on an attention mask's -65,504."""


class Fp16Peaks:
    def __init__(self, sites: SiteMap) -> None:
        self.is_on = True
        self._sites = sites
        self._peaks: dict[Site, torch.Tensor] = {}

    def applies_to(self, call: OperatorCall) -> bool:
        """Return whether the operator computes an activation or a gradient, which unscaling and clipping do not."""
        if not self.is_on or self._sites.phase not in ("forward", "backward", "after the step"):
            return False
        # Uninitialised memory holds no result yet, and neither does the output of a collective that is still running.
        if not call.is_aten or call.is_allocation:
            return False
        is_differentiated = torch.is_grad_enabled() and any(x.requires_grad for x in call.inputs)
        return bool(is_differentiated or self._sites.modules or running_node())

    def measure(self, call: OperatorCall, result: Any) -> None:
        for output in call.outputs(result):
            if output.dtype == torch.float16 and is_plain(output):
                lowest, peak = output.detach().aminmax()
                if call.family in _NEVER_MASKED or running_node():
                    peak = peak.maximum(-lowest)
                site = self._sites.current_site(call.name)
                self._peaks[site] = peak.maximum(self._peaks[site].to(peak.device)) if site in self._peaks else peak

    def take_events(self, step: int) -> Iterator[Peaks]:
        on_device, self._peaks = self._peaks, {}
        sizes = dict(zip(on_device, fetch(list(on_device.values())), strict=True))
        # An inf or a NaN is reported by the non-finite check.
        sites = sorted((site for site, size in sizes.items() if 0 < size < math.inf), key=lambda site: -sizes[site])

        def largest(in_backward: bool) -> list[Peak]:
            in_pass = [site for site in sites if (site.place.phase == "backward") == in_backward]
            return [Peak(place=self._sites.to_place(site), size=sizes[site]) for site in in_pass[:_MAX_REPORTED_PEAKS]]

        if sites:
            yield Peaks(step=step, activations=largest(in_backward=False), gradients=largest(in_backward=True))
