"""Sketches a batch's inputs and targets, so that any split of the same samples gives the same sums."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any

import torch

from convcheck.observe.measure import later
from convcheck.observe.nested import leaves
from convcheck.observe.numerics.operators import is_dense
from convcheck.observe.sketch import sketch
from convcheck.observe.targets import Target
from convcheck.trace.events import Inputs
from convcheck.trace.sketches import BY_SAMPLE, LABELS, input_key

Batch = dict[str, Inputs]

_HASHES = 8191
"""A prime, so that a label that is off by a round number has another hash."""
_LARGEST_HASH = 2**19
"""The sum of any batch's hashes is then exact in a double."""
_ELEMENTS, _DIRECTIONS = 64, 4
"""So many elements of a sample and of its targets tell it from the others. So many sums seldom all agree by luck."""


def given_tensors(inputs: Any) -> list[torch.Tensor]:
    plain = (x for x in leaves(inputs) if type(x) is torch.Tensor and x.grad_fn is None and is_dense(x))
    return [x for x in plain if x.ndim and x.numel() and not x.is_complex()]


def sketch_inputs(tensors: list[torch.Tensor]) -> Batch:
    batch: Batch = {}
    earlier: Counter[object] = Counter()
    for x in tensors:
        kind = x.is_floating_point(), x.shape[1:]
        batch[input_key(kind[0], list(kind[1]), earlier[kind])] = Inputs(rows=len(x), sketch=later(sketch(x)))
        earlier[kind] += 1
    return batch


@torch.no_grad()
def sketch_targets(target: Target, samples: torch.Tensor | None) -> Batch:
    """The first sketch is the same in any shape and order. The second pairs the targets with the model's input."""
    values = target.values.reshape(-1)
    if target.key.endswith(LABELS):
        labels = values.long()
        counted = labels != target.ignored
        values = _hashes(values.device).index_select(0, labels % _HASHES) * counted
        sums = [counted.sum(), values.sum()]
    else:
        values = values.float().exp() if target.is_logarithm else values.float()
        sums = [values.square().sum(), values.sum(), values.abs().sum()]
    batch = {target.key: Inputs(rows=len(values), sketch=later(torch.stack(sums)))}
    if samples is not None and samples.device == values.device and len(values) % len(samples) == 0:
        batch[target.key + BY_SAMPLE] = Inputs(rows=len(samples), sketch=later(_paired(samples, values)))
    return batch


def add(total: Batch, batch: Batch) -> None:
    for key, part in batch.items():
        if so_far := total.get(key):
            ours, theirs = later(so_far.sketch), later(part.sketch)  # type: ignore[arg-type]  # still tensors
            part = Inputs(rows=so_far.rows + part.rows, sketch=ours + theirs.to(ours.device))
        total[key] = part


def _paired(samples: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Sums, over the samples, a projection of each times a projection of its targets."""
    weights = _weights(samples.device)
    x = samples.reshape(len(samples), -1)
    x = x[:, :: -(-x.shape[1] // _ELEMENTS)].float()
    # No target is left out, since few of a sample's may be other than zero.
    y = targets.view(len(samples), -1).float()
    y = (y * weights[0].repeat(-(-y.shape[1] // _ELEMENTS))[: y.shape[1]]).sum(1, keepdim=True)
    # A matmul would count as the program's work, and a twin would round it.
    products = (x[:, None] * weights[:, : x.shape[1]]).sum(2) * y
    return torch.cat([products.square().sum().view(1) / _DIRECTIONS, products.sum(0)])


@functools.cache
def _hashes(device: torch.device) -> torch.Tensor:
    # Integer draws from a generator of our own are the same on every CPU and torch release.
    dice = torch.Generator().manual_seed(2)
    return torch.randint(-_LARGEST_HASH, _LARGEST_HASH, (_HASHES,), generator=dice, device="cpu").to(device)


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    return _hashes(device)[-_DIRECTIONS * _ELEMENTS :].view(_DIRECTIONS, _ELEMENTS).float() / _LARGEST_HASH
