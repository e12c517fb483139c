"""The base class of all probes. This is a complete probe:

    class LargestWeightsProbe(Probe):
        name = "largest weights"

        def update_ends(self, update: Update) -> None:
            if self.is_due(update.step):
                with self.isolated(update.step):
                    self.record(update.step, {name: x.value.abs().max() for name, x in update.trained.items()})
                self.mark_done(update.step)

A probe overrides the `Listener` callbacks that it needs. A check then reads the recorded numbers with
`evidence.measured("largest weights")`. A probe that has more to report than named numbers declares an
event of its own in `trace/events.py`, and passes it to `self.emit`.

A probe follows two rules:

- It leaves training bitwise identical. If it cannot guarantee that, it raises `NeedsRerun` unless `self.disposable`.
- It does not call `.item()` for each tensor, which would make the host wait for the GPU every time. Tensors in an
  event are fetched together, in one transfer, when the event is written.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch

from convcheck.core.errors import describe_internal_error
from convcheck.observe import private
from convcheck.observe.listener import Listener
from convcheck.observe.measure import later
from convcheck.observe.numerics.generators import preserve_rng_state
from convcheck.observe.numerics.memory import is_out_of_memory
from convcheck.observe.wrapping import Probing, raise_if_from_signal_handler
from convcheck.trace.events import Event, Measurement, Unprobed
from convcheck.trace.run_plan import RunPlan

Emit = Callable[[Event], object]


class NeedsRerun(Exception):
    """Raised inside `Probe.isolated` to move a probe to the disposable, eager rerun. The argument is the reason."""


class Probe(Listener):
    name: ClassVar[str]
    """Identifies the probe in the trace, and in `private.py` if it needs private names of torch."""

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        self.plan, self.emit = run_plan.probes, emit
        self.disposable = run_plan.interventions.eager
        """Whether this run exists only for probes, so that they may disturb the program."""
        self.due_steps = list(run_plan.probes.steps)
        """The steps at which the probe has yet to run, usually the first and the last."""

    def is_due(self, step: int) -> bool:
        """Return True from a planned step until `mark_done`, so a step that the loss scaler skips is not missed."""
        return bool(self.due_steps) and self.due_steps[0] <= step and self.is_supported(step)

    def mark_done(self, step: int) -> None:
        self.due_steps = [due for due in self.due_steps if due > step]

    def schedule(self, step: int) -> None:
        """Make the probe due at one more step."""
        bisect.insort(self.due_steps, step)

    def last_step_moves(self, old: int, new: int) -> None:
        self.due_steps = sorted(new if step == old else step for step in self.due_steps)

    def record(self, step: int, values: dict[str, torch.Tensor]) -> None:
        """Write named one-element tensors to the trace."""
        self.emit(Measurement(probe=self.name, step=step, values={name: later(x) for name, x in values.items()}))

    @contextmanager
    def isolated(self, step: int) -> Iterator[None]:
        """Suspend recording while the probe works, and restore the random generators afterwards.

        An exception in the block ends the probe, and training continues. An exception outside makes the case an error.
        """
        try:
            with Probing(), preserve_rng_state():
                yield
        except NeedsRerun as reason:
            self.give_up(step, str(reason), rerun=not self.disposable)
        except Exception as error:
            raise_if_from_signal_handler(error)
            self.give_up(
                step, "the probe ran out of memory" if is_out_of_memory(error) else describe_internal_error(error)
            )

    def is_supported(self, step: int) -> bool:
        """Return whether this release of torch has the private names that the probe needs. If not, end the probe."""
        if self.name in private.NEEDS and (reason := private.explain_missing(self.name)):
            self.give_up(step, reason)
            return False
        return True

    def give_up(self, step: int, reason: str, rerun: bool = False, due: bool = True) -> None:
        """End the probe. The report lists its check as not checked, with this reason.

        With `rerun`, the probe runs in the eager rerun instead. `due=False` means that the probe cannot apply to such a
        program at all, so that `--strict` does not count it as an error.
        """
        self.emit(Unprobed(probe=self.name, step=step, reason=reason, rerun=rerun, due=due))
        self.due_steps = []
