"""Works out which models an optimizer trains, and names its tensors after their parameters.

A tensor is matched to a parameter by identity. An fp32 master weight is a separate tensor, so it is matched to a
half-precision parameter by shape and value.
"""

from __future__ import annotations

import functools
import re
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
from convcheck.observe.tensors import HALF, describe_quantisation, dtype_name, read_values
from convcheck.trace.events import Tensor

_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable", "initial_lr"}
_NOT_SETTINGS_PATTERN = re.compile("name|label|kahan|stochastic_round")
"""A group's name, and how its update is rounded to half precision, are not hyperparameters either."""
_MAX_SETTING_LENGTH = 64
"""A longer string is unlikely to be a choice among a few options."""


def group_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the hyperparameters of each parameter group, such as `lr` and `betas`."""

    def is_recordable(value: Any) -> bool:
        if isinstance(value, (tuple, list)):
            return len(value) <= 4 and all(
                isinstance(x, (int, float, torch.Tensor)) and is_recordable(x) for x in value
            )
        if value is None or isinstance(value, str):
            return len(value or "") <= _MAX_SETTING_LENGTH
        return value.numel() == 1 if isinstance(value, torch.Tensor) else isinstance(value, (bool, int, float))

    return [{k: v for k, v in group.items() if _is_setting(k) and is_recordable(v)} for group in optimizer.param_groups]


@functools.cache
def _is_setting(key: object) -> bool:
    return key not in _NOT_SETTINGS and not _NOT_SETTINGS_PATTERN.search(str(key))


class Inventory:
    """The tensors of one optimizer, and the models and modules that own them."""

    def __init__(self, optimizer: Optimizer, prefixes: dict[int, str], last_model: nn.Module | None) -> None:
        """`prefixes` maps the id of each model named so far to the prefix of its names. New models are added to it."""
        self.identity = [id(tensor) for tensor in optimizer_tensors(optimizer)]
        """The ids of the optimizer's tensors. If they change, a new inventory is needed."""
        inner = unwrap_optimizer(optimizer)
        self.kind = inner.kind if isinstance(inner, OptimizerAdapter) else type(inner).__name__
        entries, self.roots = _match_to_parameters(optimizer, last_model)
        self.modules: dict[str, nn.Module] = {}
        for root in self.roots:
            prefix = prefixes.setdefault(id(root), f"{type(root).__name__}#{len(prefixes) + 1}" if prefixes else "")
            self.modules.update(named_modules(root, prefix))
        self._may_depend_on_mode = {name: x for name, x in self.modules.items() if depends_on_mode(x) is not False}

        self._parameters: dict[int, tuple[torch.Tensor, list[str]]] = {}
        """Each parameter by id, with its names. A tied parameter has several."""
        for path, module in self.modules.items():
            # A subclass may override `named_parameters` without its `remove_duplicate`, as TorchRL's losses do.
            for key, parameter in module._parameters.items():
                if parameter is not None:
                    self._parameters.setdefault(id(parameter), (parameter, []))[1].append(join_names(path, key))
        self.trained: dict[str, TrainedTensor] = {}
        by_parameter = {id(entry.parameter): entry for entry in entries}
        for identity, (_, names) in self._parameters.items():
            if identity in by_parameter:
                self.trained[names[0]] = by_parameter[identity]
        for at, entry in enumerate(entry for entry in entries if entry.parameter is None):
            self.trained[f"{self.kind}.tensor{at}"] = entry

    def buffers(self) -> dict[str, torch.Tensor]:
        # The buffers are looked up each time, because casting a model replaces them.
        return {
            join_names(path, key): local_tensor(buffer)
            for path, module in self.modules.items()
            for key, buffer in module._buffers.items()
            if buffer is not None and buffer.is_floating_point() and key not in module._non_persistent_buffers_set
        }

    def find_modules_in_eval_mode(self) -> list[tuple[str, nn.Module]]:
        return [(name or type(x).__name__, x) for name, x in self._may_depend_on_mode.items() if not x.training]

    def describe_tensors(self, with_starts: bool) -> dict[str, Tensor]:
        """Describe every parameter and trained tensor. `with_starts` adds a sketch of its starting values."""
        tensors = {names[0]: _describe_tensor(tensor, names[1:]) for tensor, names in self._parameters.values()}
        for tensor, names in self._parameters.values() if with_starts else ():
            is_frozen = names[0] not in self.trained and not tensor.is_meta
            if is_frozen and (values := read_values(local_tensor(tensor))) is not None:
                tensors[names[0]].start = later(sketch_of_part(values, part_of(tensor)))
        for name, entry in self.trained.items():
            described = tensors.setdefault(name, replace(_describe_tensor(entry.held, []), in_model=False))
            described.group, described.held_gradient = entry.group, entry.held.grad is not None
            described.start = later(sketch_of_part(entry.value, entry.part)) if with_starts else []
            described.part = entry.part.name if entry.part else None
            described.start_holds = find_coarsest_dtype([entry.value])
            if entry.parameter is not None and entry.held is not entry.parameter:
                rounded = entry.value.to(entry.parameter.dtype)
                described.master, described.master_is_rounded = True, later((rounded == entry.value).all())
        return tensors


def _describe_tensor(tensor: torch.Tensor, aliases: list[str]) -> Tensor:
    part = part_of(tensor)
    return Tensor(
        shape=whole_shape(tensor),
        dtype=dtype_name(tensor.dtype),
        tied=aliases,
        gradient=tensor.grad is not None,
        start=[],
        placement="sharded" if part else "replicated",
        part=part.name if part else None,
        quantised=describe_quantisation(local_tensor(tensor)),
    )


def _list_entries(optimizer: Optimizer) -> list[TrainedTensor]:
    if isinstance(optimizer, OptimizerAdapter):
        return list(map(replace, optimizer.entries))
    held = [(at, tensor) for at, group in enumerate(optimizer.param_groups) for tensor in group["params"]]
    is_flattened = any(hasattr(x, "_is_flat_param") or hasattr(x, "_fsdp_flattened") for _, x in held)
    if is_flattened and (rank_and_world()[1] > 1 or any(hasattr(x, "_fqns") for _, x in held)):
        raise Unreadable(
            "it is sharded with FullyShardedDataParallel (FSDP1). convcheck supports `fully_shard` (FSDP2)"
        )
    return [TrainedTensor(tensor, at, part=part_of(tensor)) for at, tensor in held]


def _match_to_parameters(
    optimizer: Optimizer, last_model: nn.Module | None
) -> tuple[list[TrainedTensor], list[nn.Module]]:
    """Return the optimizer's tensors, each with its parameter where one is found, and the models that own those."""
    entries = _list_entries(optimizer)
    all_roots = find_roots()
    owned = {id(root): {id(p): p for p in root.parameters()} for root in all_roots}
    live = [root for root in all_roots if any(p.grad is not None for p in owned[id(root)].values())]
    # If some model has gradients and this optimizer has none, the optimizer was built for another copy of the model.
    is_stale = bool(live) and all(entry.held.grad is None for entry in entries)
    held = {id(entry.held if entry.parameter is None else entry.parameter) for entry in entries}
    # Several roots may own the same parameters. The one that is most likely the program's model comes first.
    candidates = sorted(
        live if is_stale else all_roots,
        key=lambda root: (
            isinstance(root, (torch.fx.GraphModule, nn.ParameterList)),
            -len(held & owned[id(root)].keys()),
            all(root is not x for x in live),  # not `in`, because torchmetrics overloads `==`
            all(x is not last_model for x in root.modules()),  # after a resume, the old model may have the same values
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
    half_parameters = {
        key: p
        for root in candidates
        for key, p in owned[id(root)].items()
        if p.dtype in HALF and p.requires_grad and key not in held
    }
    matched = []
    for entry in entries:
        is_master = entry.parameter is None and entry.held.grad is not None
        parts = _match_master(entry, half_parameters) if is_master else []
        for part in parts:
            adopt(part.parameter)  # type: ignore[arg-type]
        matched += parts or [entry]
    # An optimizer that belongs to no model is described together with the models that it should have trained.
    if not roots and any(entry.parameter is None and entry.held.grad is None for entry in matched):
        roots += [root for root in candidates if any(root is x for x in live)]
    return matched, roots


def _match_master(entry: TrainedTensor, half_parameters: dict[int, nn.Parameter]) -> list[TrainedTensor]:
    """Return an entry for each parameter whose master this tensor holds, and remove those from `half_parameters`."""
    master = entry.value

    def equal(values: torch.Tensor, parameter: torch.Tensor) -> bool:
        return torch.equal(values.to(local_tensor(parameter)).reshape(-1), local_tensor(parameter).detach().reshape(-1))

    same_shape = [
        p for p in half_parameters.values() if p.shape == entry.held.shape and local_tensor(p).shape == master.shape
    ]
    if same_shape:
        # If no parameter has equal values, the master has diverged from its parameter, so match them by order.
        parameter = next((p for p in same_shape if equal(master, p)), same_shape[0])
        return [replace(entry, parameter=half_parameters.pop(id(parameter)))]
    # Otherwise the master may be a flat buffer that holds several parameters end to end.
    flat, parts, start = master.reshape(-1), [], 0
    while start < len(flat):
        found = next(
            (p for p in half_parameters.values() if p.numel() and equal(flat[start : start + p.numel()], p)), None
        )
        if found is None:
            return []
        parts.append(
            TrainedTensor(entry.held, entry.group, half_parameters.pop(id(found)), slice(start, start + found.numel()))
        )
        start += found.numel()
    return parts
