"""Measures the gradients and weight changes of each update, and keeps track of the program's optimizers.

Optimizers are numbered in the order of their first updates. One that is rebuilt, as when a program resumes from a
checkpoint, keeps the number of the optimizer that it replaces.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe.measure import (
    FetchedNumber,
    NamedValues,
    copy_tensors,
    digest,
    later,
    measure_changes,
    measure_ulps,
    norm,
    norms,
    relative_error,
)
from convcheck.observe.model import depends_on_mode, find_roots
from convcheck.observe.recording.environment import describe_environment
from convcheck.observe.recording.inventory import Inventory, group_settings
from convcheck.observe.recording.sketches import sketch_direction
from convcheck.observe.recording.trained import TrainedTensor, optimizer_tensors, unwrap_optimizer
from convcheck.observe.shards import local_tensor, model_parallel_ranks, rank_and_world
from convcheck.observe.tensors import HALF, dtype_name, leaves, stores_values_directly
from convcheck.trace.events import DIRECTION_STEPS, WEIGHT_CHANGE_STEPS, Call, Model, OptimizerState, Step


@dataclass
class TrackedOptimizer:
    index: int
    optimizer: weakref.ref[Optimizer]
    inventory: Inventory
    is_compared: bool
    """False in a shadow rerun, whose trace is not compared with another and so omits the costlier measurements."""
    rebuilt: bool = False
    is_described: bool = False
    before: dict[str, torch.Tensor] = field(default_factory=dict)
    """A copy of the weights before the update. It is freed afterwards, to leave room for activations and shadows."""
    updates_applied: int = 0
    _settings: dict[tuple[int, str], object] = field(default_factory=dict)
    """The entries of the parameter groups before the update, from `_identify_settings`."""
    _gradients: NamedValues = field(default_factory=lambda: norms({}))
    _skipped: FetchedNumber | None = None
    """Whether a fused optimizer skipped its last update. The value reaches the host only when the event is written."""

    def describe(self, step: int, built: Call | None) -> Model:
        self.is_described = True
        devices = (local_tensor(entry.held).device for entry in self.inventory.trained.values())
        return Model(
            optimizer=self.index,
            optimizer_class=self.inventory.kind,
            step=step,
            rebuilt=self.rebuilt,
            environment=describe_environment(next(devices, torch.device("cpu"))),
            tensors=self.inventory.describe_tensors(with_starts=self.is_compared),
            buffers={name: dtype_name(buffer.dtype) for name, buffer in self.inventory.buffers().items()},
            model_parallel=model_parallel_ranks(self.inventory.roots),
            built=built,
            module_classes={
                name: type(module).__name__
                for name, module in self.inventory.modules.items()
                if name.rpartition(".")[2].isdigit()
            },
        )

    def measure_before(self, optimizer: Optimizer, step: int) -> Step:
        """Begin the step's event, and copy the weights so that their change can be measured."""
        if self._skipped is not None:
            self.updates_applied += not self._skipped.value
            self._skipped = None
        trained = self.inventory.trained
        self._gradients = norms({})
        record = Step(
            step=step,
            optimizer=self.index,
            skipped=getattr(optimizer, "found_inf", False),
            groups=group_settings(optimizer),
            in_autocast=any(torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda")),
            gradients=later(self._gradients),
            state=_measure_state(unwrap_optimizer(optimizer)),
        )
        self._settings = _identify_settings(record.groups)
        if rank_and_world()[1] > 1:
            record.weights = later(norms({name: x.in_model for name, x in trained.items()}))
        self.before = copy_tensors(self._compared_weights())
        return record

    def measure_gradients(
        self, record: Step, due: dict[str, TrainedTensor], factor: torch.Tensor | float | None
    ) -> None:
        """Add the gradients of the `due` tensors to the event, times a `factor` that the optimizer will apply."""
        given = {name: gradient for name, x in due.items() if (gradient := x.gradient) is not None}
        addends = {name: addend for name in given if (addend := due[name].addend) is not None}
        gradients = norms(given | addends)
        if factor is not None:
            factor = torch.as_tensor(factor).reshape(())
            gradients.values = gradients.values * factor.to(gradients.values.device)
            addends = {name: x * factor.to(x.device) for name, x in addends.items()}
        self._gradients.extend(gradients)
        # Without the padding, a tensor of one element would be fetched as a number and not as a list.
        record.addends |= {name: later(nn.functional.pad(x, (0, 1))) for name, x in addends.items()}
        record.gradient_directions |= self._sketch_directions(given | addends, whole=addends)

    def measure_after(self, optimizer: Optimizer, record: Step) -> Step:
        """Add the change of each weight to the event, and the settings that the optimizer has written."""
        weights, before, self.before = self._compared_weights(), self.before, {}
        is_early, needs_sums = (
            self.is_compared and self.updates_applied < steps for steps in (DIRECTION_STEPS, WEIGHT_CHANGE_STEPS)
        )
        updates, sums = measure_changes(before, weights, with_sums=needs_sums, in_place=is_early)
        record = replace(record, updates=later(updates), travel=later(sums))
        settings = _identify_settings(group_settings(optimizer)).items() - self._settings.items()
        record.estimates = sorted({key for (_, key), _ in settings})
        record.update_directions = self._sketch_directions({name: before[name] for name in weights})
        coarse = (x for x in weights if weights[x].dtype in HALF or is_early)
        record.spacing = {name: later(x) for name, x in measure_ulps({name: weights[name] for name in coarse}).items()}
        skipped: object = record.skipped
        if isinstance(skipped, torch.Tensor):
            self._skipped = FetchedNumber(skipped)
            record.skipped = later(self._skipped)
        else:
            self.updates_applied += not skipped
        return record

    def _compared_weights(self) -> dict[str, torch.Tensor]:
        return {name: entry.value for name, entry in self.inventory.trained.items()} if self.is_compared else {}

    def _sketch_directions(
        self, tensors: dict[str, torch.Tensor], whole: Container[str] = ()
    ) -> dict[str, list[float]]:
        if not self.is_compared or self.updates_applied >= DIRECTION_STEPS:
            return {}
        trained = self.inventory.trained
        return {
            name: later(sketch_direction(x, None if name in whole else trained[name].part))
            for name, x in tensors.items()
        }

    def add_model_state(
        self, record: Step, eval_modules: list[tuple[str, nn.Module]] | None, with_digests: bool
    ) -> Step:
        """Add buffer norms and module modes. `eval_modules` is as of the step's first backward, or None if unknown."""
        in_eval = self.inventory.find_modules_in_eval_mode() if eval_modules is None else eval_modules
        record = replace(
            record,
            eval_modules=[name for name, module in in_eval if depends_on_mode(module)],
            other_eval_modules=[name for name, module in in_eval if not depends_on_mode(module)],
            buffers=later(norms(self.inventory.buffers())),
        )
        if with_digests and self.is_compared and (optimizer := self.optimizer()):
            state = [x for x in leaves(list(unwrap_optimizer(optimizer).state.values())) if isinstance(x, torch.Tensor)]
            record.digests = {"weights": digest(optimizer_tensors(optimizer)), "optimizer state": digest(state)}
        return record


def _identify_settings(groups: list[dict[str, Any]]) -> dict[tuple[int, str], object]:
    """Give each setting a token that changes when it is written. Reading a tensor's value would wait for the GPU."""

    def identify(x: Any) -> object:
        if not isinstance(x, torch.Tensor):
            return x
        return id(x), None if x.is_inference() else getattr(x, "_version", None)

    return {
        (at, str(key)): tuple(map(identify, leaves(x))) for at, group in enumerate(groups) for key, x in group.items()
    }


def _measure_state(optimizer: Optimizer) -> OptimizerState:
    """Count the tensors that have optimizer state, and measure the state of the smallest one."""
    states = ((x, optimizer.state.get(x)) for x in optimizer_tensors(optimizer))
    with_state = [(x, state) for x, state in states if isinstance(state, dict) and state]
    sizes: dict[str, float] = {}
    if with_state:
        for key, value in min(with_state, key=lambda pair: pair[0].numel())[1].items():
            if isinstance(value, (int, float)):
                sizes[str(key)] = abs(value)
            elif isinstance(value, torch.Tensor) and stores_values_directly(value):  # a shard of it may be empty
                sizes[str(key)] = later(norm(value) if value.ndim else value.clone())
    return OptimizerState(tensors=len(with_state), sizes=sizes)


class Optimizers:
    def __init__(self, is_compared: bool) -> None:
        self._is_compared = is_compared
        self.tracked: list[TrackedOptimizer] = []
        self.idle: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        """The optimizers that have been built and have never stepped, by id."""
        self.built_at: dict[int, Call | None] = {}
        """The line that constructed each optimizer, by id."""
        self._prefixes: dict[int, str] = {}

    def first(self) -> Optimizer | None:
        return self.tracked[0].optimizer() if self.tracked else None

    def find_modules_in_eval_mode(self) -> list[tuple[str, nn.Module]]:
        return [x for tracked in self.tracked for x in tracked.inventory.find_modules_in_eval_mode()]

    def describe_untrained_models(self, running: nn.Module | None) -> list[str]:
        """Describe the models that the program was about to train, and that no recorded update has touched.

        These are the models of optimizers that never stepped, and `running`, whose backward was about to begin.
        """
        untrained = {id(tensor) for optimizer in self.idle.values() for tensor in optimizer_tensors(optimizer)}
        if running is not None:
            untrained |= {id(p) for p in running.parameters() if p.requires_grad and not p.is_meta}
        for tracked in self.tracked:
            untrained -= {id(p) for module in tracked.inventory.modules.values() for p in module.parameters(False)}
        if not untrained:
            return []
        descriptions = []
        for root in sorted(find_roots(), key=lambda root: len(list(root.modules()))):  # models sort before wrappers
            if own := [p for p in root.parameters() if id(p) in untrained]:
                untrained -= set(map(id, own))
                descriptions.append(f"{type(root).__name__} ({sum(p.numel() for p in own):,} parameters)")
        return descriptions

    def find(self, optimizer: Optimizer, steps_done: int, last_model: nn.Module | None) -> TrackedOptimizer:
        """Return the `TrackedOptimizer`, which is created anew if the optimizer or its set of tensors is new."""
        old = next((x for x in self.tracked if x.optimizer() is optimizer), None)
        if old and old.inventory.identity == [id(tensor) for tensor in optimizer_tensors(optimizer)]:
            return old
        if old is None and steps_done > 0:
            old = next((x for x in self.tracked if _continues(optimizer, x)), None)
        if old is None:
            inventory = Inventory(optimizer, self._prefixes, last_model)
            index = len(self.tracked)
            self.tracked.append(TrackedOptimizer(index, weakref.ref(optimizer), inventory, self._is_compared))
            return self.tracked[-1]
        # The rebuilt models take the names of the ones they replace.
        old_prefixes = [self._prefixes[id(root)] for root in old.inventory.roots]
        new_roots = Inventory(optimizer, {}, last_model).roots
        self._prefixes.update((id(root), prefix) for root, prefix in zip(new_roots, old_prefixes, strict=False))
        inventory = Inventory(optimizer, self._prefixes, last_model)
        is_rebuilt = old.optimizer() is not optimizer
        tracked = TrackedOptimizer(old.index, weakref.ref(optimizer), inventory, self._is_compared, is_rebuilt)
        self.tracked[old.index] = tracked
        return tracked


def _continues(optimizer: Optimizer, old: TrackedOptimizer) -> bool:
    """Return whether the optimizer resumes the old one's training, as opposed to training a new model."""
    new = optimizer_tensors(optimizer)
    previous = {id(entry.held): entry.held for entry in old.inventory.trained.values()}
    before = [previous[key] for key in old.inventory.identity if key in previous]
    if [x.shape for x in new] != [x.shape for x in before]:
        return False
    largest = max(range(len(new)), key=lambda at: new[at].numel())
    return old.optimizer() is None or bool(_relative_distance(new[largest], before[largest]) < 0.5)


def _relative_distance(new: torch.Tensor, old: torch.Tensor) -> float:
    new, old = local_tensor(new).detach().cpu(), local_tensor(old).detach().cpu()
    return float(relative_error(new, old)) if new.shape == old.shape else math.inf
