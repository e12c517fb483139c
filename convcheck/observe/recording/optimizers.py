"""Numbers a program's optimizers by their first step, measures each step, and follows each through a resume."""

from __future__ import annotations

import math
import weakref
from collections.abc import Container
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe.measure import (
    Named,
    Noted,
    digest,
    distances,
    keep,
    later,
    norm,
    norms,
    relative_error,
    spacings,
)
from convcheck.observe.recording import environment
from convcheck.observe.recording.inventory import Inventory, group_settings
from convcheck.observe.recording.sketches import direction
from convcheck.observe.recording.trained import TrainedTensor, optimizer_tensors, unwrap_optimizer
from convcheck.observe.shards import local_tensor, model_parallel_ranks, rank_and_world
from convcheck.observe.tensors import HALF, dtype_name, holds_its_values, leaves
from convcheck.trace.events import DIRECTION_STEPS, TRAVEL_STEPS, Call, Model, OptimizerState, Step


@dataclass
class TrackedOptimizer:
    index: int
    optimizer: weakref.ref[Optimizer]
    inventory: Inventory
    is_compared: bool
    """False in a rerun for the shadow step, which is spared the dearer measurements."""
    rebuilt: bool = False
    described: bool = False
    before: dict[str, torch.Tensor] = field(default_factory=dict)
    """The weights before the step. The memory is kept from step to step."""
    applied: int = 0
    _gradients: Named = field(default_factory=lambda: norms({}))
    _skipped: Noted | None = None
    """Whether a fused optimizer skipped its last step. The host learns that only when the step is written."""

    def describe(self, step: int, built: Call | None) -> Model:
        self.described = True
        device = next(
            (local_tensor(entry.held).device for entry in self.inventory.trained.values()), torch.device("cpu")
        )
        return Model(
            optimizer=self.index,
            optimizer_class=self.inventory.kind,
            step=step,
            rebuilt=self.rebuilt,
            environment=environment.describe(device),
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
        if self._skipped is not None:
            self.applied += not self._skipped.value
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
            state=_state(unwrap_optimizer(optimizer)),
        )
        if rank_and_world()[1] > 1:
            record.weights = later(norms({name: x.in_model for name, x in trained.items()}))
        keep(self.before, {name: entry.value for name, entry in trained.items()})
        return record

    def measure_gradients(
        self, record: Step, due: dict[str, TrainedTensor], factor: torch.Tensor | float | None
    ) -> None:
        """Adds these tensors' to the record. `factor` is one that the optimizer has yet to apply to them."""
        given = {name: gradient for name, x in due.items() if (gradient := x.gradient) is not None}
        addends = {name: addend for name in given if (addend := due[name].addend) is not None}
        gradients = norms(given | addends)
        if factor is not None:
            factor = torch.as_tensor(factor).reshape(())
            gradients.values = gradients.values * factor.to(gradients.values.device)
            addends = {name: x * factor.to(x.device) for name, x in addends.items()}
        self._gradients.extend(gradients)
        # Padded, since a tensor of one element would be fetched as a number.
        record.addends |= {name: later(nn.functional.pad(x, (0, 1))) for name, x in addends.items()}
        record.gradient_directions |= self._directions(given | addends, whole=addends)

    def measure_after(self, record: Step) -> Step:
        weights = {name: entry.value for name, entry in self.inventory.trained.items()}
        is_early, travels = (self.is_compared and self.applied < steps for steps in (DIRECTION_STEPS, TRAVEL_STEPS))
        updates, travel = distances(self.before, weights, with_sums=travels, in_place=is_early)
        record = replace(record, updates=later(updates), travel=later(travel))
        record.update_directions = self._directions({name: self.before[name] for name in weights})
        coarse = (x for x in weights if weights[x].dtype in HALF or is_early)
        record.spacing = {name: later(x) for name, x in spacings({name: weights[name] for name in coarse}).items()}
        skipped: object = record.skipped
        if isinstance(skipped, torch.Tensor):
            self._skipped = Noted(skipped)
            record.skipped = later(self._skipped)
        else:
            self.applied += not skipped
        return record

    def _directions(self, tensors: dict[str, torch.Tensor], whole: Container[str] = ()) -> dict[str, list[float]]:
        if not self.is_compared or self.applied >= DIRECTION_STEPS:
            return {}
        trained = self.inventory.trained
        return {name: later(direction(x, None if name in whole else trained[name].part)) for name, x in tensors.items()}

    def with_state(self, record: Step, eval_modules: list[str] | None, with_digests: bool) -> Step:
        """`eval_modules` are those of the step's first backward, if the models were known by then."""
        record = replace(
            record,
            eval_modules=self.inventory.in_eval_mode() if eval_modules is None else eval_modules,
            buffers=later(norms(self.inventory.buffers())),
        )
        if with_digests and self.is_compared and (optimizer := self.optimizer()):
            state = [x for x in leaves(list(unwrap_optimizer(optimizer).state.values())) if isinstance(x, torch.Tensor)]
            record.digests = {"weights": digest(optimizer_tensors(optimizer)), "optimizer state": digest(state)}
        return record


def _state(optimizer: Optimizer) -> OptimizerState:
    kept = [
        (x, state) for x in optimizer_tensors(optimizer) if isinstance(state := optimizer.state.get(x), dict) and state
    ]
    sizes: dict[str, float] = {}
    if kept:
        for key, value in min(kept, key=lambda pair: pair[0].numel())[1].items():
            if isinstance(value, (int, float)):
                sizes[str(key)] = abs(value)
            elif isinstance(value, torch.Tensor) and holds_its_values(value):  # a shard of it may be empty
                sizes[str(key)] = later(norm(value) if value.ndim else value.clone())
    return OptimizerState(tensors=len(kept), sizes=sizes)


class Optimizers:
    def __init__(self, is_compared: bool) -> None:
        self._is_compared = is_compared
        self.tracked: list[TrackedOptimizer] = []
        self.idle: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        """Those that have been built, and have never stepped."""
        self.built: dict[int, Call | None] = {}
        """Where each was constructed, by its identity."""
        self._prefixes: dict[int, str] = {}

    def first(self) -> Optimizer | None:
        return self.tracked[0].optimizer() if self.tracked else None

    def find(self, optimizer: Optimizer, steps_done: int, last_run: nn.Module | None) -> TrackedOptimizer:
        old = next((x for x in self.tracked if x.optimizer() is optimizer), None)
        if old and old.inventory.identity == [id(tensor) for tensor in optimizer_tensors(optimizer)]:
            return old
        if old is None and steps_done > 0:
            old = next((x for x in self.tracked if _succeeds(optimizer, x)), None)
        if old is None:
            inventory = Inventory(optimizer, self._prefixes, last_run)
            index = len(self.tracked)
            self.tracked.append(TrackedOptimizer(index, weakref.ref(optimizer), inventory, self._is_compared))
            return self.tracked[-1]
        # The rebuilt models take the names of the ones they replace.
        old_prefixes = [self._prefixes[id(root)] for root in old.inventory.roots]
        new_roots = Inventory(optimizer, {}, last_run).roots
        self._prefixes.update((id(root), prefix) for root, prefix in zip(new_roots, old_prefixes, strict=False))
        inventory, rebuilt = Inventory(optimizer, self._prefixes, last_run), old.optimizer() is not optimizer
        self.tracked[old.index] = TrackedOptimizer(
            old.index, weakref.ref(optimizer), inventory, self._is_compared, rebuilt
        )
        return self.tracked[old.index]


def _succeeds(optimizer: Optimizer, old: TrackedOptimizer) -> bool:
    """Whether the optimizer carries on from the old one, rather than training another model of the same shape."""
    new = optimizer_tensors(optimizer)
    previous = {id(entry.held): entry.held for entry in old.inventory.trained.values()}
    before = [previous[key] for key in old.inventory.identity if key in previous]
    if [x.shape for x in new] != [x.shape for x in before]:
        return False
    largest = max(range(len(new)), key=lambda at: new[at].numel())
    return old.optimizer() is None or bool(_distance(new[largest], before[largest]) < 0.5)


def _distance(new: torch.Tensor, old: torch.Tensor) -> float:
    new, old = local_tensor(new).detach().cpu(), local_tensor(old).detach().cpu()
    return float(relative_error(new, old)) if new.shape == old.shape else math.inf
