"""Where each step begins and ends, which are skipped, and when to stop. It knows nothing of torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

MOST_BACKWARDS_PER_STEP = 4096
"""No one accumulates more. A program that gets there steps no optimizer that can be seen."""
MOST_STEPS_OF_OTHERS = 1000
"""Steps of other optimizers since the first one's last. A program that takes more has gone on to another stage."""


@dataclass(frozen=True)
class BackwardBegins:
    pass


@dataclass(frozen=True)
class OptimizerArrives:
    """An optimizer is about to step, or a scaler is about to decide whether it does."""

    index: int


@dataclass(frozen=True)
class OptimizerCalled:
    pass


@dataclass(frozen=True)
class OptimizerReturned:
    pass


@dataclass(frozen=True)
class ScalerSeen:
    """A GradScaler has scaled a loss of this step."""


@dataclass(frozen=True)
class ScalerStepBegins:
    pass


@dataclass(frozen=True)
class ScalerStepEnds:
    pass


@dataclass(frozen=True)
class ScalerUpdated:
    scale_fell: Callable[[], bool]
    """Asked only where it matters, since the host must wait for the answer."""


@dataclass(frozen=True)
class GradientsCleared:
    overflowed: Callable[[], bool]


@dataclass(frozen=True)
class ScaleReported:
    """A hand-written scaler has called `convcheck.log_scale`."""

    skipped: bool


@dataclass(frozen=True)
class StepRecorded:
    index: int
    finite: bool
    """Whether all of its updates were finite."""


Event = (
    BackwardBegins
    | OptimizerArrives
    | OptimizerCalled
    | OptimizerReturned
    | ScalerSeen
    | ScalerStepBegins
    | ScalerStepEnds
    | ScalerUpdated
    | GradientsCleared
    | ScaleReported
    | StepRecorded
)


class Decision(Enum):
    GO_ON = "go on"
    SKIPPED = "skipped"
    """The step in progress has ended without an update."""
    OF_LAST_STEP = "of the last step"
    """The reported scale describes the step that has just ended."""
    DONE = "done"
    LOST = "lost"
    NO_OPTIMIZER = "no-optimizer"


class _Scaler(Enum):
    GRAD_SCALER = auto()
    HAND_WRITTEN = auto()


class StepTracker:
    def __init__(self, last_step: int) -> None:
        self.done = 0
        """Steps of the first optimizer, with those of an earlier process that this one resumes."""
        self.records = 0
        """Steps of any optimizer, in this process."""
        self.backwards = 0
        self.depth = 0
        """A subclass or a wrapper steps an optimizer from within its own step. The outermost counts."""
        self._last_step = last_step
        self._optimizers = 0
        self._steps_of_others = 0
        self._lost = False
        self._scaled_by: _Scaler | None = None
        self._last_lacks_scale = False
        self._records_before_scaler = 0

    @property
    def step(self) -> int:
        """The step in progress, counted from 1."""
        return self.done + 1

    def step_of(self, index: int) -> int:
        """The first optimizer ends a step. Those that follow it belong to the same one."""
        return self.step if index == 0 else self.done

    def handle(self, event: Event) -> Decision:
        match event:
            case BackwardBegins():
                return self._backward()
            case OptimizerArrives(index):
                self._optimizers = max(self._optimizers, index + 1)
                if index == 0 and self.step > self._last_step:
                    return Decision.DONE
            case OptimizerCalled():
                self.depth += 1
            case OptimizerReturned():
                self.depth -= 1
            case ScalerSeen():
                self._scaled_by = _Scaler.GRAD_SCALER
            case ScalerStepBegins():
                self._records_before_scaler = self.records
            case ScaleReported(skipped):
                return self._scale_reported(skipped)
            case StepRecorded(index, finite):
                self._end_step(index, finite)
            case _ if self._shows_skip(event):
                return Decision.SKIPPED
        return Decision.GO_ON

    def _backward(self) -> Decision:
        # A further optimizer may still have its turn in the last step. After one step it may not have shown itself.
        if self.step > self._last_step and self._optimizers < 2 and self.done > 1:
            return Decision.DONE
        if self._steps_of_others >= MOST_STEPS_OF_OTHERS:
            return Decision.DONE
        if self._lost:  # weights never recover from inf or NaN
            return Decision.LOST
        self.backwards += 1
        return Decision.NO_OPTIMIZER if self.backwards > MOST_BACKWARDS_PER_STEP else Decision.GO_ON

    def _shows_skip(self, event: Event) -> bool:
        has_grad_scaler = self._scaled_by is _Scaler.GRAD_SCALER
        match event:
            case ScalerStepEnds():  # it never called the optimizer
                return self.records == self._records_before_scaler
            case ScalerUpdated(scale_fell):  # the program saw the overflow by itself, and never called step
                return bool(self.backwards) and has_grad_scaler and scale_fell()
            case GradientsCleared(overflowed):
                # Of several optimizers, some may still hold an earlier step's inf, which GradScaler has dealt with.
                left_over = self._optimizers > 1 and has_grad_scaler
                return bool(self.backwards) and not self.depth and not left_over and overflowed()
        return False

    def _scale_reported(self, skipped: bool) -> Decision:
        if not self.backwards and self._last_lacks_scale:
            self._last_lacks_scale = False
            return Decision.OF_LAST_STEP
        self._scaled_by = _Scaler.HAND_WRITTEN
        return Decision.SKIPPED if skipped and self.backwards else Decision.GO_ON

    def _end_step(self, index: int, finite: bool) -> None:
        self.done = max(self.done, self.step_of(index))
        self.records += 1
        self._steps_of_others = self._steps_of_others + 1 if index else 0
        self._lost, self._last_lacks_scale = not finite, self._scaled_by is None
        self.backwards, self._scaled_by = 0, None
