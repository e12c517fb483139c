"""Numeric sketches: a few numbers that tell two tensors apart, yet barely move when a tensor is rounded."""

from __future__ import annotations

import functools
import math
from collections import Counter
from typing import Any

import torch

from convcheck.observe.measure import later, norm
from convcheck.observe.recording.targets import Target
from convcheck.observe.shards import Part
from convcheck.observe.tensors import is_dense, leaves
from convcheck.trace.events import Inputs
from convcheck.trace.sketches import BY_SAMPLE, LABELS, input_key

_PERIOD = 8191  # a prime, so that the signs line up with no tensor's rows
_DIRECTIONS = 4
_COLUMNS = 1021  # a prime too
_PROJECTIONS = 16
"""With so many, a distance between two directions is known to a fifth."""
_AT_ONCE = 2**22
"""Elements of a shard whose indices are in memory together."""


@functools.cache
def _signs(device: torch.device) -> torch.Tensor:
    # Integer draws from a generator of our own are the same on every CPU and torch release.
    draws = torch.randint(2, (_DIRECTIONS, _PERIOD), generator=torch.Generator().manual_seed(1), device="cpu")
    return (draws * 2 - 1).float().to(device)


def sketch(rows: torch.Tensor) -> torch.Tensor:
    """The sum of squares, then projections on fixed signs. Each adds up over rows, whatever their order or split."""
    rows = rows.detach().float().reshape(len(rows), -1)
    total = rows[0] if len(rows) == 1 else rows.sum(0)
    folded = torch.nn.functional.pad(total, (0, -len(total) % _PERIOD)).view(-1, _PERIOD).sum(0)
    return torch.cat([rows.square().sum().view(1), (_signs(rows.device) * folded).sum(1)])


def sketch_of_part(values: torch.Tensor, part: Part | None) -> torch.Tensor:
    """The sketches of a tensor's parts add up to that of the whole."""
    if part is None:
        # In pieces, since a large embedding's temporaries would each be new memory.
        return torch.stack([sketch(x[None]) for x in values.reshape(-1).split(512 * _PERIOD)]).sum(0)
    flat = values.reshape(-1).float()
    folded = _folded_part(flat, part, _PERIOD, signed=False)
    return torch.cat([flat.square().sum().view(1), (_signs(flat.device) * folded).sum(1)])


def _folded_part(flat: torch.Tensor, part: Part, period: int, signed: bool) -> torch.Tensor:
    """Each element is added where folding the whole tensor would put it."""
    folded = flat.new_zeros(period)
    for start in range(0, len(flat), _AT_ONCE):
        values = flat[start : start + _AT_ONCE]
        at = part.indices(start, start + len(values), flat.device)
        folded.index_add_(0, at % period, values * _signs(flat.device)[0][at % _PERIOD] if signed else values)
    return folded


@functools.cache
def _column_signs(device: torch.device) -> torch.Tensor:
    draws = torch.randint(2, (_PROJECTIONS, _COLUMNS), generator=torch.Generator().manual_seed(2), device="cpu")
    return (draws * 2 - 1).float().to(device)


@torch.no_grad()
def direction(tensor: torch.Tensor, part: Part | None = None) -> torch.Tensor:
    """Projections of the elements in their logical order on fixed signs, over the norm. All zero for a zero tensor.

    A large tensor is first folded, under signs of another period, so that one pass serves all projections. There is
    no matmul, which autocast, TF32 or a twin would round. Times their norms, the projections of a tensor's parts
    add up to the whole's.
    """
    dense = tensor.to_dense() if tensor.is_sparse else tensor
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1).float()
    rows, rest = divmod(len(flat), _COLUMNS)
    folded = flat
    if part:
        folded = _folded_part(flat, part, _COLUMNS, signed=math.prod(part.shape) >= _COLUMNS)
    elif rows:
        signed = _signs(flat.device)[0].repeat(len(flat) // _PERIOD + 1)[: len(flat)].mul_(flat)
        folded = signed[: rows * _COLUMNS].view(rows, _COLUMNS).sum(0)
        folded[:rest] += signed[rows * _COLUMNS :]
    size = norm(flat)
    return torch.where(size > 0, (_column_signs(flat.device)[:, : len(folded)] * folded).sum(1) / size, 0.0)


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
