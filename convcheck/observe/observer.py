"""Turns what the hooks see into a trace: one event for each optimizer step, taken or skipped."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, SupportsFloat
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.numerics import private
from convcheck.numerics.blame import ours
from convcheck.numerics.determinism import pin_convolution_algorithms
from convcheck.numerics.generators import Generators
from convcheck.numerics.kernels import Kernels
from convcheck.observe import environment
from convcheck.observe.inventory import group_settings, held_tensors
from convcheck.observe.measure import digest, distances, fetch, keep, norms
from convcheck.observe.models import wrapped_attribute
from convcheck.observe.nested import leaves
from convcheck.observe.optimizers import Known, Optimizers
from convcheck.observe.pending import Pending, sketch_batch
from convcheck.observe.plant import Plant
from convcheck.observe.probes.schedule import Probes
from convcheck.observe.replay import Replay
from convcheck.observe.unjudged import unjudged_models
from convcheck.trace import writer
from convcheck.trace.watch import Watch

MOST_BACKWARDS_PER_STEP = 4096


class Observer:
    def __init__(self, watch: Watch, folder: Path, kernels: Kernels) -> None:
        self.watch = watch
        self.probes = Probes(watch, self.emit)
        self.plant = Plant(watch.plant)
        self.replay = Replay(watch.replay)
        self.pending = Pending()
        self.records = 0
        self.in_backward = False
        self.in_optimizer = False
        self.idle_optimizers: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        """Those that have never stepped."""
        self.capturing = False
        """While a CUDA graph is captured, nothing really runs, and the host may not wait for the GPU."""
        self._folder = folder
        self._kernels = kernels
        self._path: Path | None = None
        self._pid = 0
        self._steps_done = 0
        self._stops = 0
        self._lost = False
        self._optimizers = Optimizers()
        self._open: dict[str, Any] = {}
        self._notes: dict[str, str | int] = {}
        self._last_had_scale = True
        self._model: nn.Module | None = None
        """The outermost module of the forward whose backward comes next."""
        self._last_run: nn.Module | None = None
        self._batch: dict[str, dict[str, Any]] = {}
        self._first_forward: Generators | None = None
        self._attention: dict[str, str | None] = {}
        kernels.on_work, kernels.on_attention = self._work, self._attended
        if reason := private.why_not("kernels"):
            self._notes["kernels_unseen"] = reason

    # The trace

    def emit(self, kind: str, **fields: Any) -> dict[str, Any]:
        fetched: dict[str, Any] = fetch(fields)
        writer.append(self._trace(), kind, **fetched)
        return fetched

    def _trace(self) -> Path:
        # Opened late: launchers and DataLoader workers never get here, and by now the process knows its rank.
        if self._path is None:
            rank, world = environment.rank_and_world()
            self._path, self._pid = writer.trace_file(self._folder, rank), os.getpid()
            self._steps_done = writer.steps_written(self._path)
            self.emit("start", format=writer.FORMAT, rank=rank, world=world, step=self._steps_done)
        return self._path

    @property
    def step(self) -> int:
        """The step in progress, counted from 1."""
        self._trace()
        return self._steps_done + 1

    def _stop(self, reason: str) -> None:
        self.emit("stop", reason=reason, unjudged=self._unjudged() if reason == "done" else [])
        self._stops += 1
        if self._stops > 2:  # the program swallows even SystemExit
            sys.stdout.flush()
            os._exit(0)
        raise SystemExit(0)

    def _unjudged(self) -> list[str]:
        if not self.records:  # an earlier process has taken all the steps
            return [f"a further training process ({os.path.basename(sys.argv[0])})"]
        judged = [known.inventory for known in self._optimizers.known]
        models = unjudged_models(judged, list(self.idle_optimizers.values()), self._model)
        return [f"a further model, {name}" for name in models]

    def refuse_capture(self) -> None:
        """A captured backward or optimizer step is replayed with no Python, and so out of the observer's sight."""
        if self.capturing:
            self._stop("captured")

    # Forward and backward

    def _training(self) -> bool:
        return torch.is_grad_enabled() and not self.in_backward and not self.capturing

    def before_forward(self, module: nn.Module) -> None:
        self.probes.entering(module)
        if self.capturing:  # the forwards so far only warmed the graph up
            self._model, self._batch = None, {}
            self.probes.forward_abandoned()
        if self.probes.busy or not self._training():
            return
        # An evaluation that forgot no_grad gives way to the training forward after it.
        first = self._model is None or (not self._model.training and module.training and bool(self._batch))
        if first and wrapped_attribute(module) != "module" and any(p.requires_grad for p in module.parameters()):
            self._model, self._last_run, self._batch = module, module, {}
            if pin_convolution_algorithms():
                self._notes["benchmark_overridden"] = 1
            self.replay.before_forward(module)
            if not self.records and not self.pending.backwards and self._first_forward is None:
                self._first_forward = Generators.now()
                self._nudge_compiled(module)
            self.probes.forward_begins(self.step, module)
        self.probes.module_begins(module)

    def _nudge_compiled(self, model: nn.Module) -> None:
        """A twin's noise does not reach a compiler's own kernels. Weights that are rounded otherwise do."""
        if (twin := self._kernels.twin) and self._notes.get("compile_requested") and self.step == 1:
            for parameter in model.parameters():
                parameter.data.copy_(twin.round(parameter.detach()))

    def after_forward(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        self.probes.leaving()
        if self.probes.busy or not self._training():
            return
        if module is self._model and not self._batch:
            self._batch = sketch_batch((args, kwargs))
        self.probes.module_ran(module, args, kwargs, output)

    def _work(self, dtype: str, multiply_adds: float, operands: Sequence[torch.Tensor] = ()) -> None:
        if not self.probes.busy and not self.capturing and (self.in_backward or torch.is_grad_enabled()):
            self.pending.compute[dtype] += multiply_adds
            self.probes.kernel_ran(multiply_adds, operands)

    def _attended(self, kernel: str, replaced: str | None) -> None:
        if not self.probes.busy and (replaced or kernel not in self._attention):
            self._attention[kernel] = replaced
            self._notes["attention"] = " and ".join(sorted(self._attention))
            if replaced:
                self._notes["attention_replaced"] = replaced

    @contextmanager
    def backward(self, tensors: list[Any], weights: list[Any]) -> Iterator[None]:
        self.refuse_capture()
        if self.step > self.watch.steps and len(self._optimizers.known) < 2 and self._steps_done > 1:
            self._stop("done")
        if self._lost:  # weights never recover from inf or NaN
            self._stop("lost")
        pending = self.pending
        pending.backwards += 1
        if pending.backwards > MOST_BACKWARDS_PER_STEP:
            self._stop("no-optimizer")
        if environment.rank_and_world()[1] > 1:
            self.emit("backward")  # tells a rank that hangs from those that wait for it
        if self._first_forward:
            self.emit("random", drew=self._first_forward.drawn_from())
            self._first_forward = None
        if not self._open:  # a line search evaluates its closure again; the first evaluation is the step's
            for tensor, weight in zip(tensors, weights, strict=False):
                if isinstance(tensor, torch.Tensor) and tensor.numel() == 1:
                    pending.add_loss(tensor, weight)
            pending.batches.append(self._batch)
        if pending.eval_modules is None and self._optimizers.known:
            pending.eval_modules = [name for x in self._optimizers.known for name in x.inventory.in_eval_mode()]
        self.probes.before_backward(self.step, tensors, weights, pending)
        pending.scaled_loss = False
        self._model, self._batch = None, {}
        self.in_backward = True
        try:
            yield
        finally:
            self.in_backward = False
        self.probes.after_backward(self.step, pending)

    def discarding(self, tensors: Iterator[torch.Tensor] | list[torch.Tensor]) -> None:
        """Gradients are being cleared. If they overflowed and no step was taken, a scaler has skipped the step."""
        # With several optimizers, some may still hold what an earlier step left, which GradScaler has dealt with.
        if (
            self.pending.backwards
            and not self.in_optimizer
            and (len(self._optimizers.known) < 2 or not self.pending.scaler)
        ):
            sizes = norms({str(at): x.grad for at, x in enumerate(tensors) if x.grad is not None})
            if not sizes.values.isfinite().all():
                self.skipped(None)

    # Optimizer steps

    def arrive(self, optimizer: Optimizer) -> Known:
        known = self._optimizers.find(optimizer, self.step - 1, self._last_run)
        if known.index == 0 and self.step > self.watch.steps:
            self._stop("done")
        return known

    def describe(self, known: Known) -> None:
        if not known.described:
            known.described = True
            device = next((entry.held.device for entry in known.inventory.trained.values()), torch.device("cpu"))
            facts = {"environment": environment.describe(device), **known.inventory.describe()}
            self.emit("model", optimizer=known.index, step=self._step_of(known.index), rebuilt=known.rebuilt, **facts)

    def _step_of(self, index: int) -> int:
        return self.step if index == 0 else self.step - 1

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients are final and the weights are about to change."""
        if self._open:
            return
        known = self.arrive(optimizer)
        self.describe(known)
        step, trained = self._step_of(known.index), known.inventory.trained
        self.plant.before_measuring(trained)
        self.replay.force(optimizer, known.index, step)
        gradients = norms({name: x.gradient for name, x in trained.items() if x.gradient is not None})
        # A fused optimizer is handed scaled gradients, and skips by itself.
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            gradients.values = gradients.values / scale.to(gradients.values.device)
        self._open = {"groups": group_settings(optimizer), "gradients": gradients}
        self._open["skipped"] = self.replay.suppress(optimizer, known.index, step) or getattr(
            optimizer, "found_inf", False
        )
        self._open["in_autocast"] = any(torch.is_autocast_enabled(kind) for kind in ("cpu", "cuda"))
        if environment.rank_and_world()[1] > 1:
            self._open["weights"] = norms(
                {n: x.value if x.parameter is None else x.parameter for n, x in trained.items()}
            )
        keep(known.before, {name: entry.value for name, entry in trained.items()})
        self.probes.before_update(step, optimizer, trained)
        self.plant.before_update(optimizer, trained, step)

    def after_update(self, optimizer: Optimizer) -> None:
        self.before_update(optimizer)  # for an optimizer that never called its closure
        known = self.arrive(optimizer)
        trained = known.inventory.trained
        self.plant.after_update(optimizer, trained)
        updates = distances(known.before, {name: entry.value for name, entry in trained.items()})
        self._close(known, {**self._open, "updates": updates})

    def skipped(self, optimizer: Optimizer | None) -> None:
        first = self._optimizers.known[0].optimizer() if self._optimizers.known else None
        optimizer = optimizer or first
        if optimizer is None and self.step > self.watch.steps:
            self._stop("done")
        known = self.arrive(optimizer) if optimizer else None
        self._close(known, {"skipped": True, "groups": group_settings(optimizer) if optimizer else []})

    def _close(self, known: Known | None, measured: dict[str, Any]) -> None:
        index = known.index if known else 0
        step = self._step_of(index)
        record = {"step": step, "optimizer": index, **self.pending.record(), **measured}
        if known:
            seen = self.pending.eval_modules
            record["eval_modules"] = known.inventory.in_eval_mode() if seen is None else seen
            record["buffers"] = norms(known.inventory.buffers())
            if step == self.watch.steps and (optimizer := known.optimizer()):
                state = [x for x in leaves(list(optimizer.state.values())) if isinstance(x, torch.Tensor)]
                record["digests"] = {"weights": digest(held_tensors(optimizer)), "optimizer state": digest(state)}
        self._notes.update(environment.compiled_graphs())
        if self._kernels.overrode_tf32:
            self._notes["tf32_overridden"] = 1
        written = self.emit("step", **record, notes=self._notes)
        self._lost = not all(map(math.isfinite, written.get("updates", {}).values()))
        self.probes.step_ended(step)
        if step == self.watch.steps:  # a run that ends earlier saves it on exit
            self.save_gpu_memory()
        self._last_had_scale = self.pending.scale is not None
        self.pending, self._open = Pending(), {}
        self.records += 1
        self._steps_done = max(self._steps_done, step)

    def save_gpu_memory(self) -> None:
        if self.watch.measure_gpu_memory and self._pid == os.getpid():  # not a launcher, nor a DataLoader's worker
            environment.gpu_memory().save(self._folder)

    # The calls open to any program

    @ours
    def metrics(self, values: dict[str, SupportsFloat]) -> None:
        numbers = {}
        for name, value in values.items():
            try:
                numbers[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                sys.exit(f"convcheck.log({name}=...) needs one number, and was given a {type(value).__name__}.")
        self.emit("metrics", step=self.step - 1, values=numbers)

    @ours
    def hand_scale(self, scale: float, skipped: bool) -> None:
        if self.pending.backwards or self._last_had_scale:
            self.pending.scale, self.pending.scaler = scale, None
            if skipped and self.pending.backwards:
                self.skipped(None)
        else:  # called after the step that it describes
            self.emit("scale", scale=scale)
            self._last_had_scale = True

    def compute(self, dtype: str, multiply_adds: float) -> None:
        self._work(dtype, multiply_adds)

    def note(self, facts: dict[str, str | int]) -> None:
        self._notes.update(facts)

    def refusal(self, cause: str, message: str) -> None:
        self.emit("refusal", cause=cause, message=message)
