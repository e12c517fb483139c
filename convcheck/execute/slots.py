"""Shares out cores and GPUs among waiting jobs, the longest first."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Closed(Exception):
    pass


class Slots:
    def __init__(self, cores: int, gpus: list[str]) -> None:
        self._cores, self._gpus = cores, list(gpus)
        self._changed = threading.Condition()
        self._waiting: set[tuple[float, int]] = set()
        self._arrivals = itertools.count()
        self._closed = False

    @contextmanager
    def take(self, cores: int, gpus: int, cost: float) -> Iterator[list[str]]:
        ticket = (-cost, next(self._arrivals))

        def my_turn() -> bool:
            # One free core will do even for many ranks: sharing cores for a while wastes less than leaving one idle.
            return ticket == min(self._waiting) and self._cores > 0 and len(self._gpus) >= gpus

        with self._changed:
            self._waiting.add(ticket)
            self._changed.wait_for(lambda: self._closed or my_turn())
            self._waiting.remove(ticket)
            if self._closed:
                raise Closed
            self._cores -= cores
            mine, self._gpus = self._gpus[:gpus], self._gpus[gpus:]
            self._changed.notify_all()
        try:
            yield mine
        finally:
            with self._changed:
                self._cores += cores
                self._gpus += mine
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
