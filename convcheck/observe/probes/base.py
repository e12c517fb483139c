"""What all probes share. One that cannot run says why, and never takes the program down."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from convcheck.core.errors import own_fault
from convcheck.observe import private
from convcheck.observe.listener import Listener
from convcheck.observe.numerics.generators import preserve_rng_state
from convcheck.observe.numerics.memory import is_out_of_memory
from convcheck.observe.wrapping import Probing
from convcheck.trace.events import Event, Unprobed
from convcheck.trace.watch import Watch

Emit = Callable[[Event], object]


class NeedsRerun(Exception):
    """The probe could disturb this run, so it belongs in a disposable one."""


class Probe(Listener):
    name: ClassVar[str]
    """As an Unprobed event names it, and as `numerics/private.py` does if it needs private names of torch's."""

    def __init__(self, watch: Watch, emit: Emit) -> None:
        self.plan, self.emit = watch.probes, emit
        self.disposable = watch.interventions.eager
        """Whether this run is only for the probes, so that they may disturb it."""
        self._due = list(watch.probes.steps)

    def is_due(self, step: int) -> bool:
        """From a planned step on, until it is `done`. A step may be skipped, and then the next one serves."""
        return bool(self._due) and self._due[0] <= step and self.is_possible(step)

    def is_possible(self, step: int) -> bool:
        if self.name in private.NEEDS and (reason := private.explain_missing(self.name)):
            self.give_up(step, reason)
            return False
        return True

    def done(self, step: int) -> None:
        self._due = [later for later in self._due if later > step]

    def again_at(self, step: int) -> None:
        bisect.insort(self._due, step)

    def give_up(self, step: int, reason: str, rerun: bool = False, due: bool = True) -> None:
        self.emit(Unprobed(probe=self.name, step=step, reason=reason, rerun=rerun, due=due))
        self._due = []

    @contextmanager
    def running(self, step: int) -> Iterator[None]:
        """Meanwhile the observer looks away. Generators are put back, and an exception ends the probe alone."""
        Probing.active = True
        try:
            with preserve_rng_state():
                yield
        except NeedsRerun as why:
            self.give_up(step, str(why), rerun=not self.disposable)
        except Exception as error:
            self.give_up(step, "the probe ran out of memory" if is_out_of_memory(error) else own_fault(error))
        finally:
            Probing.active = False
