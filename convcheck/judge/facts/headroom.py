"""The loss scales that the headroom probe found safe."""

from __future__ import annotations

import math

from convcheck.core.findings import scale_text
from convcheck.judge.evidence import Evidence
from convcheck.trace.events import Headroom

_ROOM = 4
"""With no floor known, advise this far below the highest safe scale: other batches have larger gradients."""


def safe_scales(evidence: Evidence, probe: Headroom) -> tuple[float | None, float] | None:
    """The lowest scale that is known to be safe, if one is, and the highest."""
    if probe.highest is None:
        return None
    in_use = evidence.scale_at(probe.step) or 1.0
    lowest = probe.lowest if probe.lowest is not None else 0 if probe.highest >= 0 else None
    return None if lowest is None else in_use * 2.0**lowest, in_use * 2.0**probe.highest


def safe_range(evidence: Evidence, probe: Headroom | None = None, or_dynamic: bool = True) -> str:
    """Advises a loss scale, from this probe or else from the first one that overflowed."""
    probe = probe or next((x for x in evidence.probed(Headroom) if x.overflows), None)
    if probe is None or (scales := safe_scales(evidence, probe)) is None:
        return "Use a lower loss scale, or dynamic scaling."
    lowest, highest = scales
    advice = 2.0 ** round(math.log2(math.sqrt(lowest * highest) if lowest else highest / _ROOM))
    span = f"from {scale_text(lowest)} to" if lowest else "up to"
    use = f"Use a loss scale of {scale_text(advice)}{', or dynamic' if or_dynamic else ' to start from'}."
    return f"Scales {span} {scale_text(highest)} are safe here. {use}"
