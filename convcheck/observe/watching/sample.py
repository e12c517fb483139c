"""Observes a few consecutive steps of a watched job. Each sample has a new observer, and leaves nothing behind."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.observe.dispatch_mode import OperatorCall
from convcheck.observe.listener import Backward, Listener
from convcheck.observe.measure import find_non_finite
from convcheck.observe.model import MODULES
from convcheck.observe.numerics.generators import count_rnn_dropout
from convcheck.observe.numerics.operators import find_operator
from convcheck.observe.observer import Observer
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.probes.double_softmax import DoubleSoftmaxProbe
from convcheck.observe.probes.headroom import HeadroomProbe
from convcheck.observe.probes.non_finite_origin import NonFiniteOriginProbe
from convcheck.observe.probes.persistent_tensors import MasterWeightsProbe
from convcheck.observe.probes.uncleared_gradients import UnclearedGradientsProbe
from convcheck.observe.recording.environment import Notes, measure_peak_memory
from convcheck.observe.recording.optimizers import Optimizers
from convcheck.observe.shadow.schedule import Parts, Schedule
from convcheck.observe.shadow.step import ShadowStep
from convcheck.observe.shards import Unreadable
from convcheck.observe.source import list_program_lines
from convcheck.observe.tensors import dtype_name, is_dense, is_float, leaves
from convcheck.observe.watching.compiled import StandIns
from convcheck.observe.watching.loss_tail import Position, locate_tail
from convcheck.observe.watching.writer import TraceBuffer
from convcheck.observe.wrapping import Probing
from convcheck.trace import events
from convcheck.trace.run_plan import ProbePlan, RunPlan
from convcheck.trace.shadow_events import LossInFp32, Place

_MEMORY_SHARE, _MIN_BYTES = 0.08, 16 * 2**20
"""The shadows may take this share of the job's peak memory. The running operator's fp32 copies come on top."""
_COPIES_OF_INPUTS = 16
"""Shadowing an operator can take this many times the memory of its half-precision inputs."""
_MAX_OPERATORS, _MAX_BACKWARDS = 200_000, 512
"""Beyond this many operators without a backward pass, or backward passes without an update, a sample is given up."""
_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
"""Freed shadows leave holes between the job's activations, which glibc would otherwise keep resident."""


class NotTraining(Exception):
    """The job is doing something else, such as an evaluation without `no_grad`. A later sample may succeed."""


class ProbeFailed(Exception):
    """Its arguments are the probe's name and the exception."""


class _EveryPart(Schedule):
    """The local lane is the costliest part, and needs only one step."""

    def parts(self, step: int) -> Parts:
        is_sampled = step in self._plan.steps
        return Parts(step == self._plan.steps[-1], is_sampled, is_sampled, is_sampled)


class SampleShadows(ShadowStep):
    """The shadow step, on the operators that a sample passes to it, and on the stand-ins of compiled code."""

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit, _EveryPart(run_plan.probes))
        self.loss_tail: dict[Position, Place] = {}
        self._sites.phase = "after the step"
        self._free_bytes, self._bytes_since_trim = _measure_free_host_memory(), 0
        self._shadows.budget.max_bytes = max(int(_MEMORY_SHARE * measure_peak_memory()), _MIN_BYTES)
        # The logits of a large vocabulary may exceed the whole budget. The fp32 lane still measures their cost.
        self._local_lane.max_elements = self._shadows.budget.max_bytes / torch.float32.itemsize
        self.stand_ins = StandIns(self._sites, self._shadows.budget.max_bytes)

    def run_operator(self, call: OperatorCall) -> Any:
        # A GPU raises an error when it runs out of memory, but the host's kernel kills the process.
        on_host = [x.nbytes for x in call.inputs if x.is_cpu and x.element_size() <= 2 and is_dense(x)]
        if _COPIES_OF_INPUTS * max(on_host, default=0) > self._free_bytes or self._shadows.out_of_memory:
            raise MemoryError
        self._bytes_since_trim += sum(on_host)
        if self._bytes_since_trim > self._shadows.budget.max_bytes:
            self._bytes_since_trim = 0
            _trim_heap(0)
        return self.stand_ins.run_operator(call, super().run_operator)

    def forward_begins(self, step: int, model: nn.Module) -> None:
        rnns = (x for x in MODULES.find() if isinstance(x, nn.RNNBase) and x.dropout)
        if any(next(x.parameters()).is_cuda for x in rnns):
            count_rnn_dropout()
        super().forward_begins(step, model)

    def backward_begins(self, backward: Backward) -> None:
        self.loss_tail = locate_tail(backward.roots[0], self._sites)
        super().backward_begins(replace(backward, roots=list(map(self.stand_ins.find, backward.roots))))

    def free_memory(self) -> None:
        self._local_lane.end_step()
        self._fp32_lane.end_step()
        self.stand_ins = StandIns(self._sites, 0)


class SampleOrigin(NonFiniteOriginProbe):
    """The search for the first inf or NaN, on the operators that a sample passes to it."""

    def _trace_if_due(self, step: int) -> None:
        self._is_tracing = True

    def run_operator(self, call: OperatorCall) -> Any:
        return call.run() if call.is_view else self._run_operator(call)


PROBES = (DoubleSoftmaxProbe, HeadroomProbe, MasterWeightsProbe, UnclearedGradientsProbe, SampleShadows)


class Sample(Observer):
    trace: TraceBuffer

    def __init__(self, steps: range, kinds: list[type[Probe]], first_optimizer: Optimizer | None) -> None:
        last = steps[-1]
        plan = ProbePlan(steps=list(steps), origin_step=last)
        super().__init__(RunPlan(sys.maxsize, probes=plan), TraceBuffer(), Notes(), [])
        self.steps, self.began = steps, time.perf_counter()
        self.applied_steps = 0
        self.gap_shares: list[float] = []
        """For each step, what rounding adds to the first optimizer's loss, as a share of that loss."""
        self.origin: events.Origin | None = None
        self.unprobed: list[events.Unprobed] = []
        self.has_compiled_code = False
        self._is_training = False
        self._operator_count = 0
        self.tracker.done, self.optimizers = steps[0] - 1, Optimizers(is_compared=False)
        if first_optimizer is not None:  # so that the optimizers have the same numbers in every sample
            self.optimizers.find(first_optimizer, 0, None)
        probes = [kind(self.run_plan, self.emit) for kind in kinds]
        for probe in (x for x in probes if isinstance(x, HeadroomProbe)):
            probe.due_steps = [last]  # it takes several backward passes
        self.add_listeners(*(x for x in probes if x.is_supported(last)))
        self.reader = next((x for x in probes if isinstance(x, SampleShadows | SampleOrigin)), None)
        """The probe that gets the operators."""

    @property
    def wants_operators(self) -> bool:
        """A compiled backward pass may be compiling itself, and its operators have no shadows."""
        return self._is_training and not (self.has_compiled_code and self.phase.in_backward)

    def before_forward(self, module: nn.Module) -> None:
        MODULES.add(module)
        super().before_forward(module)
        if not self.phase.in_backward and not Probing.active:
            self._is_training = self.phase.model is not None

    def begin_compiled_forward(self) -> None:
        """No module hook runs in compiled code, so the first graph with gradients may begin the forward pass."""
        self.has_compiled_code = self._is_training = True
        if self.phase.model is None:
            self.phase.model = nn.Module()
            self.notify(Listener.forward_begins, self.tracker.step, self.phase.model)

    def run_operator(self, call: OperatorCall) -> Any:
        self._operator_count += 1
        if (self._operator_count > _MAX_OPERATORS and not self.phase.in_backward) or call.is_captured:
            raise NotTraining
        result = self.reader.run_operator(call) if self.reader else call.run()
        if (matmul := find_operator(call.operator)) and is_dense(lead := leaves(call.args[matmul.operands[0]])[0]):
            self.log_compute(dtype_name(lead.dtype), matmul.multiply_adds(call.args, result))
        return result

    def notify(self, callback: Callable[..., None], *args: Any) -> None:
        if callback is Listener.backward_ends:
            self._operator_count = 0
            if self.tracker.backwards > _MAX_BACKWARDS:
                raise NotTraining
        for bound in self._callbacks[callback]:
            try:
                bound(*args)
            except Exception as error:
                if Probing.active:  # a probe is running the job's code, and handles the exception itself
                    raise
                raise ProbeFailed(bound.__self__.name, error) from None  # type: ignore[attr-defined]

    def emit(self, event: events.Event) -> dict[str, Any]:
        written = super().emit(event)
        if isinstance(event, events.Step) and event.optimizer == 0:
            self.applied_steps += not written["skipped"]
        elif isinstance(event, LossInFp32) and event.optimizer == 0 and event.in_fp32:
            # The floor is the less noisy figure, but compiled code has none.
            self.gap_shares.append((event.floor or event.loss - event.in_fp32) / abs(event.in_fp32))
        elif isinstance(event, events.Origin):
            self.origin = event
        elif isinstance(event, events.Unprobed):
            self.unprobed.append(event)
        return written

    def find_origin_of(self, outputs: Any) -> events.Origin | None:
        """Return the origin of an inf or NaN in the outputs of a repeated forward pass."""
        tensors = list(filter(is_float, leaves(outputs)))
        if not find_non_finite(tensors):
            return None
        origin = self.find_origin_of_skip(tensors)
        return origin and origin.without_lines(list_program_lines())

    def find_origin_of_skip(self, losses: list[torch.Tensor]) -> events.Origin | None:
        """Return the origin of the inf or NaN in a forward pass that no backward will follow."""
        self.notify(Listener.backward_begins, Backward(self.tracker.step, losses, [], self.pending))
        self.notify(Listener.run_ends)
        return self.origin

    def close(self) -> None:
        """Free the tensors now. The observer and its probes refer to each other, and a job may disable `gc`."""
        if isinstance(self.reader, SampleShadows):
            self.reader.free_memory()
        self.reader, self._callbacks = None, {callback: [] for callback in self._callbacks}

    def _stop(self, reason: str, detail: str | None = None) -> NoReturn:
        raise Unreadable(detail) if reason == "unreadable" else NotTraining


def _measure_free_host_memory() -> int:
    """Take the lower of what the machine has available and what is left of the container's limit."""
    free = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]

    def read(path: str, pattern: str = r"\d+") -> int:
        return int(re.findall(pattern, Path(path).read_text())[0])

    with suppress(OSError, IndexError):
        free.append(1024 * read("/proc/meminfo", r"MemAvailable:\s*(\d+)"))
        group = "/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().partition("0::")[2].strip()
        free.append(read(f"{group}/memory.max") - read(f"{group}/memory.stat", r"\banon (\d+)"))
    return min(free)
