"""The limits on which a watched job and its judge must agree."""

from convcheck.core.formats import COLLAPSED_SCALE

FORK_SECONDS = 30
"""The fork that traces an inf or NaN is ended after this time, and the judge then stops waiting for it."""
WINDOW = 32
"""Infs and NaNs within this many steps are taken to have one cause. A loss scale falls to 1 in fewer steps."""


def is_collapsed(scale: float | None) -> bool:
    """None stands for a step without a loss scale."""
    return scale is not None and scale < COLLAPSED_SCALE
