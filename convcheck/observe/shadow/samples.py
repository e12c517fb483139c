"""Follows a random draw to the operator that rounds it, to see whether the program also uses it unrounded.

A rounded sample is as good a sample as the one that was drawn, so it is no fault that it differs from its shadow:

    action = (mean + std * torch.randn_like(mean)).bfloat16()

That holds only while nothing else has seen the draw. If the program scores `action` both before and after the cast,
the two scores are of different samples.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from convcheck.observe.dispatch_mode import OperatorCall
from convcheck.observe.graph import Site, SiteMap
from convcheck.observe.tensors import HALF, is_float, is_plain

_DRAWS = {"rand", "rand_like", "randn", "randn_like", "normal", "uniform"}
_CASTS = ("_to_copy", "copy")
_FINISHES_SAMPLE = (*_CASTS, "add", "addcmul")
"""These operators store a sample, or add its mean. Any other one computes something from it, and its error counts."""
_MAX_DEPTH = 6
"""A sample is finished within this many operators of its draw: a scale, a shift, a squashing, a clip and a cast."""


@dataclass(eq=False)
class Sample:
    """A tensor that holds a random draw, or an elementwise function of one."""

    draw: int
    """The number of the draw. Later draws have higher numbers."""
    parent: Sample | None = None
    site: Site | None = None
    """The operator that computed it from `parent`."""
    depth: int = 0
    uses: set[Site] = field(default_factory=set)

    def other_use(self) -> Site | None:
        """Return an operator that uses the draw as it was before it became this tensor."""
        if self.parent is None:
            return None
        others = sorted(self.parent.uses - {self.site}, key=lambda x: (x.place.source or "", x.place.operator))
        return others[0] if others else self.parent.other_use()


class Samples:
    def __init__(self, sites: SiteMap) -> None:
        self._sites, self._draws = sites, itertools.count()
        self._samples: WeakKeyDictionary[torch.UntypedStorage, Sample] = WeakKeyDictionary()

    def applies_to(self, call: OperatorCall) -> bool:
        return call.family in _DRAWS or any(map(self._find, call.inputs))

    def follow(self, call: OperatorCall, result: Any) -> None:
        if call.family in _DRAWS:
            for output in filter(is_plain, call.outputs(result)):
                self._samples[output.untyped_storage()] = Sample(next(self._draws))
            return
        outputs = list(filter(is_float, call.outputs(result)))
        if not outputs or call.name.endswith("_like"):  # a check such as `isfinite` does not score the sample
            return
        site, output = self._sites.current_site(call.name), outputs[0]
        inputs = call.inputs[1:] if call.family == "copy" else call.inputs
        used = [(x, sample) for x in inputs if (sample := self._find(x))]
        for _, sample in used:
            sample.uses.add(site)
        is_elementwise = call.family in _CASTS or torch.Tag.pointwise in call.operator.tags
        # With several, the latest draw is the noise, and the others are earlier samples, such as the last state.
        parents = [sample for x, sample in used if is_elementwise and x.shape == output.shape]
        if (parent := max(parents, key=lambda x: x.draw, default=None)) and parent.depth < _MAX_DEPTH:
            self._samples[output.untyped_storage()] = Sample(parent.draw, parent, site, parent.depth + 1)
        else:
            self._samples.pop(output.untyped_storage(), None)

    def rounded_by(self, call: OperatorCall, output: torch.Tensor) -> Sample | None:
        """Return the sample that this operator has just rounded into `output`, if it has."""
        return self._find(output) if call.family in _FINISHES_SAMPLE and output.dtype in HALF else None

    def _find(self, x: torch.Tensor) -> Sample | None:
        """A weight is drawn at random too, but it is no sample."""
        return self._samples.get(x.untyped_storage()) if is_plain(x) and not isinstance(x, nn.Parameter) else None
