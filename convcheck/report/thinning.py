"""Long series, cut down to what a chart can show. Extremes are kept, since an average would hide a departure."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from convcheck.trace.signals import Series

Indices = NDArray[np.intp]
STRETCHES = 80


def starts(length: int, most: int) -> Indices:
    """Where each of at most `most` stretches of about equal length begins."""
    count = min(length, most)
    return np.arange(count) * length // max(count, 1)


def extremes(series: Series) -> Indices:
    """The places of the first and last values, and of each stretch's lowest and highest."""
    present = np.flatnonzero(~np.isnan(series))
    if present.size <= 2 * STRETCHES:
        return present
    parts = np.array_split(present, STRETCHES)
    found = [part[pick(series[part])] for part in parts for pick in (np.argmin, np.argmax)]
    return np.unique([present[0], *found, present[-1]])


def spaced(steps: Sequence[float], edges: tuple[float, float]) -> list[float]:
    """The first and the last of these steps in each stretch of the frame."""
    left, right = edges
    inside = sorted(step for step in steps if left <= step <= right)
    stretches = (list(x) for _, x in groupby(inside, key=lambda step: (step - left) * STRETCHES // (right - left)))
    return sorted({step for stretch in stretches for step in (stretch[0], stretch[-1])})
