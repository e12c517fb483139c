"""What an optimizer trains: its tensors, matched to the model's parameters by identity, or by shape and value."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe.measure import find_coarsest_dtype, later
from convcheck.observe.model import depends_on_mode, find_roots, join_names, named_modules
from convcheck.observe.recording.sketches import sketch_of_part
from convcheck.observe.recording.trained import OptimizerAdapter, TrainedTensor, optimizer_tensors, unwrap_optimizer
from convcheck.observe.shards import Unreadable, local_tensor, part_of, rank_and_world, whole_shape
from convcheck.observe.tensors import HALF, dtype_name, quantised_as, values_of
from convcheck.trace.events import Tensor

_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable", "initial_lr"}
_NOT_ARITHMETIC = re.compile("name|label|kahan|stochastic_round")
"""What a group is called, and how its update is rounded into half precision, are no hyperparameters either."""
_LONGEST_CHOICE = 64
"""Characters. A longer string is no choice among a few options."""


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    def plain(value: Any) -> bool:
        if isinstance(value, (tuple, list)):
            return len(value) <= 4 and all(isinstance(x, (int, float, torch.Tensor)) and plain(x) for x in value)
        if value is None or isinstance(value, str):
            return len(value or "") <= _LONGEST_CHOICE
        return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, (bool, int, float))

    return [{k: v for k, v in group.items() if _is_setting(k) and plain(v)} for group in optimizer.param_groups]


@functools.cache
def _is_setting(key: object) -> bool:
    return key not in _NOT_SETTINGS and not _NOT_ARITHMETIC.search(str(key))


class Inventory:
    def __init__(self, optimizer: Optimizer, prefixes: dict[int, str], last_run: nn.Module | None) -> None:
        """`prefixes` maps the models that have been named so far to their prefixes; new models are added to it."""
        self.identity = [id(tensor) for tensor in optimizer_tensors(optimizer)]
        self.kind = (
            optimizer.kind if isinstance(optimizer, OptimizerAdapter) else type(unwrap_optimizer(optimizer)).__name__
        )
        entries, roots = _match(optimizer, last_run)
        self.roots = roots
        self.modules: dict[str, nn.Module] = {}
        for root in roots:
            prefix = prefixes.setdefault(id(root), f"{type(root).__name__}#{len(prefixes) + 1}" if prefixes else "")
            self.modules.update(named_modules(root, prefix))
        self._mode_dependent = {name: module for name, module in self.modules.items() if depends_on_mode(module)}

        self._parameters: dict[int, tuple[torch.Tensor, list[str]]] = {}
        for path, module in self.modules.items():
            for key, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                self._parameters.setdefault(id(parameter), (parameter, []))[1].append(join_names(path, key))
        self.trained: dict[str, TrainedTensor] = {}
        by_parameter = {id(entry.parameter): entry for entry in entries}
        for identity, (_, names) in self._parameters.items():
            if identity in by_parameter:
                self.trained[names[0]] = by_parameter[identity]
        for at, entry in enumerate(entry for entry in entries if entry.parameter is None):
            self.trained[f"{self.kind}.tensor{at}"] = entry

    def buffers(self) -> dict[str, torch.Tensor]:
        # Looked up each time, since casting a model replaces its buffers.
        return {
            join_names(path, key): local_tensor(buffer)
            for path, module in self.modules.items()
            for key, buffer in module._buffers.items()
            if buffer is not None and buffer.is_floating_point() and key not in module._non_persistent_buffers_set
        }

    def in_eval_mode(self) -> list[str]:
        return [name or type(module).__name__ for name, module in self._mode_dependent.items() if not module.training]

    def describe_tensors(self, with_starts: bool) -> dict[str, Tensor]:
        tensors = {names[0]: _describe(tensor, names[1:]) for tensor, names in self._parameters.values()}
        for tensor, names in self._parameters.values() if with_starts else ():
            if (
                names[0] not in self.trained
                and not tensor.is_meta
                and (values := values_of(local_tensor(tensor))) is not None
            ):
                tensors[names[0]].start = later(sketch_of_part(values, part_of(tensor)))
        for name, entry in self.trained.items():
            described = tensors.setdefault(name, replace(_describe(entry.held, []), in_model=False))
            described.group, described.held_gradient = entry.group, entry.held.grad is not None
            described.start = later(sketch_of_part(entry.value, entry.part)) if with_starts else []
            described.part = entry.part.name if entry.part else None
            described.start_holds = find_coarsest_dtype([entry.value])
            if entry.parameter is not None and entry.held is not entry.parameter:
                rounded = entry.value.to(entry.parameter.dtype)
                described.master, described.master_is_rounded = True, later((rounded == entry.value).all())
        return tensors


def _describe(tensor: torch.Tensor, aliases: list[str]) -> Tensor:
    part = part_of(tensor)
    return Tensor(
        shape=whole_shape(tensor),
        dtype=dtype_name(tensor.dtype),
        tied=aliases,
        gradient=tensor.grad is not None,
        start=[],
        placement="sharded" if part else "replicated",
        part=part.name if part else None,
        quantised=quantised_as(local_tensor(tensor)),
    )


def _entries(optimizer: Optimizer) -> list[TrainedTensor]:
    if isinstance(optimizer, OptimizerAdapter):
        return list(map(replace, optimizer.entries))
    held = [(at, tensor) for at, group in enumerate(optimizer.param_groups) for tensor in group["params"]]
    is_flattened = any(hasattr(x, "_is_flat_param") or hasattr(x, "_fsdp_flattened") for _, x in held)
    if is_flattened and (rank_and_world()[1] > 1 or any(hasattr(x, "_fqns") for _, x in held)):
        raise Unreadable("it is sharded with FullyShardedDataParallel (FSDP1). `fully_shard` (FSDP2) can be judged")
    return [TrainedTensor(tensor, at, part=part_of(tensor)) for at, tensor in held]


def _match(optimizer: Optimizer, last_run: nn.Module | None) -> tuple[list[TrainedTensor], list[nn.Module]]:
    entries = _entries(optimizer)
    everything = find_roots()
    owned = {id(root): {id(p): p for p in root.parameters()} for root in everything}
    live = [root for root in everything if any(p.grad is not None for p in owned[id(root)].values())]
    # An optimizer with no gradient at all, while some model has them, is left over from a copy of that model.
    left_over = bool(live) and all(entry.held.grad is None for entry in entries)
    held = {id(entry.held if entry.parameter is None else entry.parameter) for entry in entries}
    candidates = sorted(
        live if left_over else everything,
        key=lambda root: (
            isinstance(root, (torch.fx.GraphModule, nn.ParameterList)),
            -len(held & owned[id(root)].keys()),
            all(root is not x for x in live),  # by identity: torchmetrics makes a new module of `a == b`
            all(x is not last_run for x in root.modules()),  # after a resume, the old model may have the same values
            len(list(root.modules())),
        ),
    )
    roots: list[nn.Module] = []

    def adopt(parameter: torch.Tensor) -> torch.Tensor | None:
        owner = next((root for root in [*roots, *candidates] if id(parameter) in owned[id(root)]), None)
        if owner is not None and all(owner is not x for x in roots):
            roots.append(owner)
        return None if owner is None else parameter

    for entry in entries:
        entry.parameter = adopt(entry.held if entry.parameter is None else entry.parameter)
    halves = {
        key: p
        for root in candidates
        for key, p in owned[id(root)].items()
        if p.dtype in HALF and p.requires_grad and key not in held
    }
    matched = []
    for entry in entries:
        is_master = entry.parameter is None and entry.held.grad is not None
        parts = _masters(entry, halves) if is_master else []
        for part in parts:
            adopt(part.parameter)  # type: ignore[arg-type]
        matched += parts or [entry]
    if any(entry.parameter is None and entry.held.grad is None for entry in matched):
        roots += [root for root in candidates if root in live and not roots]
    return matched, roots


def _masters(entry: TrainedTensor, halves: dict[int, nn.Parameter]) -> list[TrainedTensor]:
    """The half-precision parameters of which this fp32 tensor is the master. They are taken out of `halves`."""
    master = entry.value

    def equal(values: torch.Tensor, parameter: torch.Tensor) -> bool:
        return torch.equal(values.to(local_tensor(parameter)).reshape(-1), local_tensor(parameter).detach().reshape(-1))

    alike = [p for p in halves.values() if p.shape == entry.held.shape and local_tensor(p).shape == master.shape]
    if alike:
        # A master that equals none has already parted from its parameter. Order is then the best guide.
        parameter = next((p for p in alike if equal(master, p)), alike[0])
        return [replace(entry, parameter=halves.pop(id(parameter)))]
    flat, parts, start = master.reshape(-1), [], 0
    while start < len(flat):
        found = next((p for p in halves.values() if p.numel() and equal(flat[start : start + p.numel()], p)), None)
        if found is None:
            return []
        parts.append(TrainedTensor(entry.held, entry.group, halves.pop(id(found)), slice(start, start + found.numel())))
        start += found.numel()
    return parts


def unjudged_models(judged: list[Inventory], idle: Iterable[Optimizer], running: nn.Module | None) -> list[str]:
    """`idle` optimizers have never stepped. `running` is the model whose backward was about to begin."""
    known = {id(p) for inventory in judged for module in inventory.modules.values() for p in module.parameters(False)}
    waiting = {id(tensor) for optimizer in idle for tensor in optimizer_tensors(optimizer)}
    if running is not None:
        waiting |= {id(p) for p in running.parameters() if p.requires_grad}
    if not (waiting := waiting - known):
        return []
    names = []
    for root in sorted(find_roots(), key=lambda root: len(list(root.modules()))):  # a model before its wrappers
        if own := [p for p in root.parameters() if id(p) in waiting]:
            waiting -= set(map(id, own))
            names.append(f"{type(root).__name__} ({sum(p.numel() for p in own):,} parameters)")
    return names
