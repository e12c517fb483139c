"""The events of the shadow step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(kw_only=True)
class Lasting:
    kind: Literal["lasting"] = "lasting"
    step: int


ShadowEvent = Lasting
