"""Decides when each probe runs. A probe that cannot run says why, and never takes the program down."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.numerics import private
from convcheck.numerics.blame import Probing
from convcheck.numerics.generators import Generators, generators_kept
from convcheck.numerics.kernels import HALF
from convcheck.numerics.memory import is_out_of_memory
from convcheck.observe.inventory import Trained
from convcheck.observe.models import module_names
from convcheck.observe.nested import leaves
from convcheck.observe.pending import Pending
from convcheck.observe.probes import headroom, modules, purity, tensor_dtypes, updates
from convcheck.observe.probes.opaque import OpaqueKernels
from convcheck.trace.watch import Watch


class Probes:
    def __init__(self, watch: Watch, emit: Callable[..., object]) -> None:
        self.graph_has_hooks = False
        """Whether the program has hooked a tensor of the graph that backward comes to next."""
        self.compile: Callable[..., Any] | None = None
        self._watch = watch
        self._emit = emit
        self._due = {probe: list(watch.probe_steps) for probe in ("modules", "headroom", "updates", "masters")}
        self._replays: list[tuple[nn.Module, dict[str, Any]]] | None = None
        self._replayed: set[Any] = set()
        self._generators: dict[int, Generators] = {}
        """As each module that is running found them."""
        self._opaque = OpaqueKernels()
        self._counting: list[Any] = []
        self._raised: dict[int, str] = {}
        self._put_off = False
        self._kernels_tried: set[object] = set()
        self._work = [0.0, 0.0]
        self._saw_fp16 = False
        self._in_second_backward = False
        self._origin: Any = None

    @property
    def busy(self) -> bool:
        """While a probe runs, the observer looks away."""
        return Probing.active

    def _is_due(self, probe: str, step: int) -> bool:
        return bool(self._due[probe]) and self._due[probe][0] <= step

    def _done(self, probe: str, step: int) -> None:
        self._due[probe] = [later for later in self._due[probe] if later > step]

    def _give_up(self, probe: str, step: int, reason: str, rerun: bool = False) -> None:
        self._emit("unprobed", probe=probe, step=step, reason=reason, rerun=rerun)
        self._due[probe] = []

    @contextmanager
    def _running(self, probe: str, step: int) -> Iterator[None]:
        Probing.active = True
        try:
            with generators_kept():
                yield
        except headroom.NeedsRerun as why:
            self._give_up(probe, step, str(why), rerun=True)
        except Exception as error:
            reason = "the probe ran out of memory" if is_out_of_memory(error) else f"{type(error).__name__}: {error}"
            self._give_up(probe, step, reason)
        finally:
            Probing.active = False

    # Module replay, and the close watch

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if self._is_due("modules", step) and (reason := private.why_not("modules")):
            self._give_up("modules", step, reason)
        if self._is_due("modules", step) and self._replays is None:
            self._replays, self._replayed, self._work = [], set(), [0.0, 0.0]
        if step == self._watch.origin_step and self._origin is None:
            if reason := private.why_not("origin"):
                self._give_up("origin", step, reason)
                return
            from convcheck.observe.probes.origin import CloseWatch

            self._origin = CloseWatch(step, self._emit)
            self._origin.__enter__()  # for good: the rerun ends with this step
            self._origin.entering(model)

    def forward_abandoned(self) -> None:
        self._replays = None

    def module_begins(self, module: nn.Module) -> None:
        if self._replays is not None and id(module) not in self._replayed:
            self._generators[id(module)] = Generators.now()

    def entering(self, module: nn.Module) -> None:
        if self._in_second_backward and not self._watch.plain:
            raise headroom.NeedsRerun("activation checkpointing would run modules once more")
        if self._origin:
            self._origin.entering(module)

    def leaving(self) -> None:
        if self._origin:
            self._origin.leaving()

    def module_ran(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        before = self._generators.pop(id(module), None)
        if self._replays is None or not self._due["modules"] or not modules.replayable(module, args, kwargs):
            return
        # Drawing again would give another output, and cuDNN's dropout could not be put back.
        if before is None or before.drawn_from():
            return
        # Compiling is slow, so then one module stands for its class.
        key = type(module) if self.compile else id(module)
        if key not in self._replayed:
            self._replayed.add(key)
            with self._running("modules", self._due["modules"][0]):
                if not self._watch.plain and not purity.is_pure(module):
                    # One that no gradient passes through, such as a metric, is not worth a rerun.
                    self._put_off |= any(torch.is_tensor(x) and x.requires_grad for x in leaves(output))
                    return
                kernel = modules.kernel_of(module, args)
                gradients = kernel not in self._kernels_tried
                self._kernels_tried.add(kernel)
                try:
                    if errors := modules.replay(module, args, kwargs, output, self.compile, gradients):
                        self._replays.append((module, errors))
                except Exception as error:  # such as a module that has no fp32 form; the others can still be replayed
                    if is_out_of_memory(error):
                        raise
                    self._raised[id(module)] = type(error).__name__

    def kernel_ran(self, multiply_adds: float, operands: Sequence[torch.Tensor]) -> None:
        self._opaque.kernel_ran()
        if self._replays is not None and operands:
            self._work[0] += multiply_adds
            self._work[1] += multiply_adds * all(map(modules.is_coarse, operands))

    def _report_replays(self, step: int) -> None:
        if self._put_off:
            self._put_off = False
            self._emit("unprobed", probe="modules", step=step, reason="a module has state of its own", rerun=True)
        if self._replays or self._raised:
            names = module_names()
            found = [
                {"name": names.get(id(module), ""), "type": type(module).__name__, **errors}
                for module, errors in self._replays or []
            ]
            raised, self._raised = {names.get(key, ""): kind for key, kind in self._raised.items()}, {}
            self._emit(
                "modules", step=step, modules=found, coarse_share=self._work[1] / max(self._work[0], 1), raised=raised
            )
        elif self._is_due("modules", step):
            reason = "no module could be replayed" if self._replayed else "no module ran outside compiled code"
            self._give_up("modules", step, reason, rerun=True)
        self._replays = None
        self._done("modules", step)

    # Loss-scale headroom

    def before_backward(self, step: int, tensors: list[Any], weights: list[Any], pending: Pending) -> None:
        self._report_replays(step)
        self._saw_fp16 = bool(pending.compute.get("float16"))
        if self._is_due("headroom", step) and pending.backwards == 1 and self._saw_fp16:
            self._headroom(step, tensors, weights)
        if step in self._watch.probe_steps[:1]:
            self._opaque.watch(tensors)
        if not pending.compute:
            self._counting = tensor_dtypes.count_elements(tensors, pending.elements)
        self.graph_has_hooks = False

    def _headroom(self, step: int, tensors: list[Any], weights: list[Any]) -> None:
        with self._running("headroom", step):
            if self.graph_has_hooks and not self._watch.plain:
                raise headroom.NeedsRerun("a second backward would call the program's hooks again")
            self._in_second_backward = True
            try:
                found = headroom.probe(tensors, weights, disposable=self._watch.plain)
            finally:
                self._in_second_backward = False
            self._emit("headroom", step=step, **found)
            self._done("headroom", step)
            if found["overflows"] and found["highest"] is not None:
                # A dynamic scale will have come down by then, and the scale that it settles on remains to be probed.
                bisect.insort(self._due["headroom"], step + max(-found["highest"], 1))

    def after_backward(self, step: int, pending: Pending) -> None:
        while self._counting:
            self._counting.pop().remove()
        for kernel in self._opaque.newly_found():
            self._emit("opaque", **kernel)
        # Compiled and checkpointed code runs its forward without grad mode, so its dtypes show only now.
        if self._is_due("headroom", step) and pending.compute.get("float16") and not self._saw_fp16:
            self._give_up("headroom", step, "the graph is compiled", rerun=True)

    # Lost updates

    def before_update(self, step: int, optimizer: Optimizer, trained: dict[str, Trained]) -> None:
        if self._origin:
            self._origin.in_optimizer({id(entry.held): name for name, entry in trained.items()})
        if self._is_due("updates", step) and any(entry.held.dtype in HALF for entry in trained.values()):
            with self._running("updates", step):
                if not self._watch.plain and not updates.is_torchs_own(optimizer):
                    raise headroom.NeedsRerun("the optimizer's step is the program's own code")
                self._emit("updates", step=step, lost=updates.probe(optimizer, trained))
            self._done("updates", step)
        if self._is_due("masters", step) and (apart := updates.apart_from_masters(trained)):
            self._emit("masters", step=step, apart=apart)
            self._done("masters", step)

    def step_ended(self, step: int) -> None:
        if self._origin:
            self._origin.finish()
