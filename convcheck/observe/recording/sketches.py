"""Summarises weights, gradients and batches in a few numbers each, so that two runs can be compared by their traces.

A sketch is a set of projections on fixed random signs. It differs between different tensors, yet barely changes when a
tensor is rounded. Sketches are sums, so those of shards, micro-batches or ranks add up to the sketch of the whole.
Baselines store these numbers, so the constants and seeds here must never change.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from typing import Any

import torch

from convcheck.observe.measure import later, norm
from convcheck.observe.numerics.memory import without_nan_fill
from convcheck.observe.objects import find_tensors
from convcheck.observe.recording.targets import Target
from convcheck.observe.shards import Part
from convcheck.observe.tensors import is_plain, unwrap_transforms
from convcheck.trace.events import Inputs
from convcheck.trace.sketches import BY_SAMPLE, InputKey, holds_labels

_PERIOD = 8191  # a prime, so that the signs line up with no tensor's rows
_DIRECTIONS = 4
_COLUMNS = 1021  # a prime too
PROJECTION_PERIOD = _PERIOD * _COLUMNS
"""The signs of `sketch_direction` repeat after this many elements, so chunks of this size can be projected apart."""
_PROJECTIONS = 16
"""This many projections estimate the distance between two directions to within about 20%."""
_CHUNK_ELEMENTS = 2**22
"""A shard is processed in chunks of this many elements, to limit the memory that their indices take."""


@functools.cache
def _signs(device: torch.device) -> torch.Tensor:
    # Integer draws from a generator of our own are the same on every CPU and torch release.
    draws = torch.randint(2, (_DIRECTIONS, _PERIOD), generator=torch.Generator().manual_seed(1), device="cpu")
    return (draws * 2 - 1).float().to(device)


def sketch(rows: torch.Tensor) -> torch.Tensor:
    """Return the sum of squares, followed by the projections. Neither depends on the order of the rows."""
    rows = rows.detach().float().reshape(len(rows), -1)
    total = rows[0] if len(rows) == 1 else rows.sum(0)
    folded = torch.nn.functional.pad(total, (0, -len(total) % _PERIOD)).view(-1, _PERIOD).sum(0)
    return torch.cat([rows.square().sum().view(1), (_signs(rows.device) * folded).sum(1)])


def sketch_of_part(values: torch.Tensor, part: Part | None) -> torch.Tensor:
    """Return the sketch of a whole tensor, or a shard's contribution to it."""
    if part is None:
        # Splitting avoids temporaries as large as the tensor, which may be a big embedding.
        return torch.stack([sketch(x[None]) for x in values.reshape(-1).split(512 * _PERIOD)]).sum(0)
    flat = values.reshape(-1).float()
    folded = _fold_part(flat, part, _PERIOD, signed=False)
    return torch.cat([flat.square().sum().view(1), (_signs(flat.device) * folded).sum(1)])


def _fold_part(flat: torch.Tensor, part: Part, period: int, signed: bool) -> torch.Tensor:
    """Add each element of a shard at its index in the whole tensor, modulo `period`."""
    folded = flat.new_zeros(period)
    for start in range(0, len(flat), _CHUNK_ELEMENTS):
        values = flat[start : start + _CHUNK_ELEMENTS]
        at = part.indices(start, start + len(values), flat.device)
        folded.index_add_(0, at % period, values * _signs(flat.device)[0][at % _PERIOD] if signed else values)
    return folded


@functools.cache
def _column_signs(device: torch.device) -> torch.Tensor:
    draws = torch.randint(2, (_PROJECTIONS, _COLUMNS), generator=torch.Generator().manual_seed(2), device="cpu")
    return (draws * 2 - 1).float().to(device)


@torch.no_grad()
@without_nan_fill()
def sketch_direction(tensor: torch.Tensor, part: Part | None = None) -> torch.Tensor:
    """Return projections of the tensor divided by its norm, or zeros for a zero tensor.

    A large tensor is first folded into a short vector, so that one pass serves all projections. No matmul is used,
    because autocast, TF32 or a twin would round it. The results for shards add up if each is multiplied by its norm.
    """
    dense = tensor.to_dense() if tensor.is_sparse else tensor
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).reshape(-1).float()
    rows, rest = divmod(len(flat), _COLUMNS)
    folded = flat
    if part:
        folded = _fold_part(flat, part, _COLUMNS, signed=math.prod(part.shape) >= _COLUMNS)
    elif rows:
        signed = _signs(flat.device)[0].repeat(len(flat) // _PERIOD + 1)[: len(flat)].mul_(flat)
        folded = signed[: rows * _COLUMNS].view(rows, _COLUMNS).sum(0)
        folded[:rest] += signed[rows * _COLUMNS :]
    size = norm(flat)
    return torch.where(size > 0, (_column_signs(flat.device)[:, : len(folded)] * folded).sum(1) / size, 0.0)


Batch = dict[str, Inputs]

_HASHES = 8191
"""The size of the table that hashes labels. It is a prime, so that an offset by a round number changes the hash."""
_LARGEST_HASH = 2**19
"""This bound keeps the sum of any batch's hashes exact in a double."""
_ELEMENTS_PER_SAMPLE = 64
"""This many elements of a sample are enough to distinguish it from the other samples."""


def find_input_tensors(inputs: Any) -> list[torch.Tensor]:
    """Return the tensors among a model's arguments that are data, as opposed to computed activations."""
    tensors = map(unwrap_transforms, find_tensors(inputs))
    data = (x for x in tensors if is_plain(x) and x.grad_fn is None and not isinstance(x, torch.nn.Parameter))
    plain = (x if type(x) is torch.Tensor else x.detach().as_subclass(torch.Tensor) for x in data)
    return [x for x in plain if x.ndim and not x.is_complex()]


def sketch_inputs(tensors: list[torch.Tensor]) -> Batch:
    batch: Batch = {}
    earlier: Counter[object] = Counter()
    for x in tensors:
        kind = x.is_floating_point(), x.shape[1:]
        key = InputKey(kind[0], tuple(kind[1]), earlier[kind])
        batch[str(key)] = Inputs(rows=len(x), sketch=later(sketch(x)))
        earlier[kind] += 1
    return batch


@torch.no_grad()
def sketch_targets(target: Target, samples: torch.Tensor | None) -> Batch:
    """Sketch a loss's targets, ignoring shape and order. With `samples`, also sketch how they pair with the inputs."""
    values = target.values.reshape(-1)
    if holds_labels(target.key):
        labels = values.long()
        counted = labels != target.ignored
        values = _hashes(values.device).index_select(0, labels % _HASHES) * counted
        sums = [counted.sum(), values.sum()]
    else:
        values = values.float().exp() if target.is_logarithm else values.float()
        sums = [values.square().sum(), values.sum(), values.abs().sum()]
    batch = {target.key: Inputs(rows=len(values), sketch=later(torch.stack(sums)))}
    if samples is not None and samples.device == values.device and len(values) % len(samples) == 0:
        batch[target.key + BY_SAMPLE] = Inputs(rows=len(samples), sketch=later(_sketch_pairs(samples, values)))
    return batch


def add_batch(total: Batch, batch: Batch) -> None:
    for key, part in batch.items():
        if so_far := total.get(key):
            old, new = later(so_far.sketch), later(part.sketch)  # type: ignore[arg-type]  # still tensors
            part = Inputs(rows=so_far.rows + part.rows, sketch=old + new.to(old.device))
        total[key] = part


def _sketch_pairs(samples: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Sum, over the samples, a projection of each sample times a projection of its targets."""
    weights = _sample_weights(samples.device)
    x = samples.reshape(len(samples), -1)
    x = x[:, :: -(-x.shape[1] // _ELEMENTS_PER_SAMPLE)].float()
    # Targets are not subsampled, because most of a sample's targets may be zero.
    y = targets.view(len(samples), -1).float()
    y = (y * weights[0].repeat(-(-y.shape[1] // _ELEMENTS_PER_SAMPLE))[: y.shape[1]]).sum(1, keepdim=True)
    # A matmul would count as the program's work, and a twin would round it.
    products = (x[:, None] * weights[:, : x.shape[1]]).sum(2) * y
    return torch.cat([products.square().sum().view(1) / _DIRECTIONS, products.sum(0)])


@functools.cache
def _hashes(device: torch.device) -> torch.Tensor:
    # Integer draws from a generator of our own are the same on every CPU and torch release.
    generator = torch.Generator().manual_seed(2)
    return torch.randint(-_LARGEST_HASH, _LARGEST_HASH, (_HASHES,), generator=generator, device="cpu").to(device)


@functools.cache
def _sample_weights(device: torch.device) -> torch.Tensor:
    return (
        _hashes(device)[-_DIRECTIONS * _ELEMENTS_PER_SAMPLE :].view(_DIRECTIONS, _ELEMENTS_PER_SAMPLE).float()
        / _LARGEST_HASH
    )
