"""Chooses the steps that the shadow step measures, and which of its parts run in each.

A shadowed step takes several times as long as a plain one, so a run has few. `CaseSchedule` chooses them while the
program trains, because they depend on what it does: which steps it skips, when it evaluates, and in which format.
"""

from __future__ import annotations

import gc
import itertools
import math
from dataclasses import dataclass

import torch
from torch import nn

from convcheck.core.formats import FP16_MAX
from convcheck.observe.listener import Listener, Update
from convcheck.observe.shadow.store import LOW_PRECISION
from convcheck.observe.shards import local_tensor
from convcheck.observe.tensors import HALF, dtype_name, is_float
from convcheck.observe.wrapping import Probing
from convcheck.trace.events import Step
from convcheck.trace.run_plan import FEWEST_GAP_STEPS, MOST_GAP_STEPS, ProbePlan, ShadowPlan
from convcheck.trace.shadow_events import Fp8, LossInFp32, Peaks, ShadowEvent

_FIRST_UPDATES = 3
"""Follow this many updates, since lost updates to optimizer state appear only after it has existed a step or two."""
_MAX_EVALUATIONS = 3
"""A program that builds a new model for each evaluation would otherwise have all of them shadowed."""
_USUAL_GAP_STEPS = 5
"""A gap that may matter is measured at a quarter of the steps, but at no fewer than this, if the run is long enough."""
_NEGLIGIBLE_GAP, _NEGLIGIBLE_FLOOR, _NEGLIGIBLE_FLOOR_OF_CROSS_ENTROPY = 1 / 2, 1 / 40, 1 / 4
"""As shares of `max_loss_gap`. Each is half of the least that `judge/checks/format_cost.py` would warn of."""
_TINY_FLOOR = 1 / 5
"""A floor below this share of a negligible one is measured only once, because it varies far less than the gap does."""
_SPARSE_GAP_STEPS = (2, 3, 5, 8, 13, 21)
"""If the program may finish at any step, these leave a recent measurement. Step 4 stays plain, and shows its speed."""
_PEAK_STEPS = 10
"""The largest fp16 values are measured in about this many evenly spaced steps of the run's second half."""
_SMALL_PEAK, _STEPS_OF_SMALL_PEAKS = FP16_MAX / 256, 5
"""Fewer steps suffice while all values are this small, as `judge/checks/number_range.py` cannot yet warn of them."""


@dataclass(frozen=True)
class Parts:
    """The parts of the shadow step that run in one step. With none, the step runs as it would without convcheck."""

    local_lane: bool = False
    fp32_lane: bool = False
    lost_updates: bool = False
    fp16_peaks: bool = False
    fp8_casts: bool = False
    """Casts to fp8 are followed whenever any part runs. This follows them in a step that has no other."""
    skips_floor: bool = False
    """Whether the fp32 lane ends at the loss. That measures the gap but not its floor, in a third of the time."""


class Schedule(Listener):
    """Measures the steps that the plan lists."""

    def __init__(self, plan: ProbePlan) -> None:
        self._plan = plan

    def parts(self, step: int) -> Parts:
        """Return what to measure in a step. This is asked when the step before it ends, and may be asked again."""
        plan = self._plan
        last = max([0, *plan.shadow_steps, *plan.shadow_evaluations])
        return Parts(step in plan.shadow_steps, step in plan.gap_steps, lost_updates=step <= last)

    def shadows_evaluation(self, after_step: int, module: nn.Module) -> bool:
        """Return whether to shadow the evaluation after a step, now that this module is about to take part in it."""
        return after_step in self._plan.shadow_evaluations

    def read(self, event: ShadowEvent) -> None:
        """Receive each of the shadow step's measurements."""


class CaseSchedule(Schedule):
    """Measures the first updates, the first evaluations, and the loss gap near the last step."""

    def __init__(self, plan: ShadowPlan) -> None:
        self._shadow_plan, self._last_step = plan, plan.last_step
        self._applied_steps = 0
        self._last_skipped_step = 0
        self._evaluations = {0}
        self._known_modules: set[tuple[int, bool]] = set()
        self._has_low_precision = self._has_fp16 = self._has_fp8 = self._has_half_copies = False
        self._has_loss_scale = self._has_large_peak = self._has_several_optimizers = self._has_tiny_floor = False
        self._is_gap_negligible: dict[int, bool] = {}
        """By step, for the applied steps whose loss gap was measured."""

    def parts(self, step: int) -> Parts:
        if step > self._last_step:
            return Parts()
        updates, is_last = self._applied_steps, step == self._last_step
        # Some faults appear late: a weight average may start late, updates shrink, and an fp8 scale goes stale.
        follows_updates = updates < _FIRST_UPDATES or self._has_half_copies
        is_local = step == 1 or updates == _FIRST_UPDATES - 1 or (is_last and (follows_updates or self._has_fp8))
        needs_gap, needs_peaks = self._needs_gap(step), self._needs_peaks(step)
        skips_floor = needs_gap and not self._needs_floor()
        return Parts(is_local, needs_gap, follows_updates, needs_peaks, self._has_fp8, skips_floor)

    def _needs_gap(self, step: int) -> bool:
        """Choose late steps. Early in training, the loss is too large for rounding to affect it."""
        if not self._has_low_precision:
            return False
        if self._is_late(step):
            late = self._list_late_gaps()
            return len(late) < FEWEST_GAP_STEPS or not all(late)
        measured = self._is_gap_negligible
        may_matter = bool(measured) and not measured[max(measured)]
        return self._shadow_plan.may_end_early and (may_matter or step in _SPARSE_GAP_STEPS)

    def _needs_floor(self) -> bool:
        """A second optimizer's floor arrives only after the parts of the next step have been chosen."""
        late = self._list_late_gaps()
        return not (late and all(late) and self._has_tiny_floor) or self._has_several_optimizers

    def _is_late(self, step: int) -> bool:
        last = self._last_step
        return step > last - min(max(last // 4, _USUAL_GAP_STEPS), MOST_GAP_STEPS, math.ceil(last / 2))

    def _list_late_gaps(self) -> list[bool]:
        """Return whether each late step's gap was negligible."""
        return [is_negligible for step, is_negligible in self._is_gap_negligible.items() if self._is_late(step)]

    def _needs_peaks(self, step: int) -> bool:
        half = self._last_step // 2
        interval = round(half / _PEAK_STEPS) if self._has_large_peak else half // _STEPS_OF_SMALL_PEAKS
        is_sampled = step > half and (self._last_step - step) % max(interval, 1) == 0
        return step == 1 or (self._has_fp16 and is_sampled)

    def shadows_evaluation(self, after_step: int, module: nn.Module) -> bool:
        """Choose a step after which a module runs for the first time, counting train and eval mode separately."""
        key = id(module), module.training
        # A teacher model runs after every step, and would use up `_MAX_EVALUATIONS` if each of its runs counted.
        if after_step and self._shadow_plan.evaluations and key not in self._known_modules:
            self._known_modules.add(key)
            if len(self._evaluations) <= _MAX_EVALUATIONS and next(module.parameters(), None) is not None:
                self._evaluations.add(after_step)
        return after_step in self._evaluations

    def read(self, event: ShadowEvent) -> None:
        self._has_fp8 |= isinstance(event, Fp8)
        if isinstance(event, Peaks):
            peaks = event.activations + ([] if self._has_loss_scale else event.gradients)
            self._has_fp16 = True
            self._has_large_peak |= any(x.size > _SMALL_PEAK for x in peaks)
        elif isinstance(event, LossInFp32) and event.step != self._last_skipped_step:
            self._read_gap(event)

    def _read_gap(self, event: LossInFp32) -> None:
        limit = self._shadow_plan.max_loss_gap * abs(event.in_fp32)
        is_negligible = abs(event.loss - event.in_fp32) < _NEGLIGIBLE_GAP * limit
        if event.floor is not None:
            negligible = limit * (_NEGLIGIBLE_FLOOR_OF_CROSS_ENTROPY if event.is_cross_entropy else _NEGLIGIBLE_FLOOR)
            is_negligible &= event.floor < negligible
            self._has_tiny_floor = abs(event.floor) < _TINY_FLOOR * negligible
        self._is_gap_negligible[event.step] = is_negligible and self._is_gap_negligible.get(event.step, True)

    def update_ends(self, update: Update) -> None:
        # The search looks at every object in the process, so it is made once early and once late.
        is_due = self._applied_steps == _FIRST_UPDATES - 1 or update.step == self._last_step - _FIRST_UPDATES
        if is_due and not self._has_half_copies:
            with Probing():
                self._has_half_copies = _has_half_copies(update)

    def update_recorded(self, record: Step) -> None:
        self._has_low_precision |= any(dtype_name(x) in (record.compute or record.elements) for x in LOW_PRECISION)
        self._has_loss_scale |= (record.scale or 1) > 1
        self._has_several_optimizers |= record.optimizer > 0
        if record.skipped:
            self._last_skipped_step = record.step
        elif record.optimizer == 0:
            self._applied_steps += 1

    def last_step_moves(self, old: int, new: int) -> None:
        self._last_step = new


def _has_half_copies(update: Update) -> bool:
    """Return whether any half-precision tensor has the shape of a trained one, as an EMA of the weights does."""
    trained = update.trained.values()
    shapes = {local_tensor(x.held).shape for x in trained}
    copies_of_masters = [x.parameter for x in trained if x.parameter is not None and x.parameter is not x.held]
    expected = {id(x) for parameter in copies_of_masters for x in (parameter, parameter.grad)}
    objects = gc.get_objects()
    tensors = itertools.compress(objects, map({torch.Tensor, nn.Parameter}.__contains__, map(type, objects)))
    return any(x.dtype in HALF and is_float(x) and x.shape in shapes and id(x) not in expected for x in tensors)
