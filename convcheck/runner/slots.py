"""Shares out cores and GPUs among waiting jobs, the longest first."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_WHOLE = 10_000
"""A GPU, in whole parts, so that what is given back adds up exactly."""


class Closed(Exception):
    pass


class Slots:
    def __init__(self, cores: int, gpus: list[str]) -> None:
        self._cores, self._gpus = cores, dict.fromkeys(gpus, _WHOLE)
        self._changed = threading.Condition()
        self._waiting: set[tuple[float, int]] = set()
        self._arrivals = itertools.count()
        self._closed = False

    @contextmanager
    def take(self, cores: int, gpus: int, cost: float, share: float = 1.0) -> Iterator[list[str]]:
        """Takes that share of each of so many GPUs."""
        ticket = (-cost, next(self._arrivals))
        parts = int(share * _WHOLE)

        def roomy() -> list[str]:
            # The emptiest first: runs that share a GPU take turns on it.
            return sorted((gpu for gpu, free in self._gpus.items() if free >= parts), key=lambda gpu: -self._gpus[gpu])

        def my_turn() -> bool:
            # One free core will do even for many ranks: sharing cores for a while wastes less than leaving one idle.
            return ticket == min(self._waiting) and self._cores > 0 and len(roomy()) >= gpus

        with self._changed:
            self._waiting.add(ticket)
            self._changed.wait_for(lambda: self._closed or my_turn())
            self._waiting.remove(ticket)
            if self._closed:
                raise Closed
            self._cores -= cores
            mine = roomy()[:gpus]
            for gpu in mine:
                self._gpus[gpu] -= parts
            self._changed.notify_all()
        try:
            yield mine
        finally:
            with self._changed:
                self._cores += cores
                for gpu in mine:
                    self._gpus[gpu] += parts
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
