"""The events of faults that are observed directly, so that the reference can have them too."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(kw_only=True)
class Uncleared:
    kind: Literal["uncleared"] = "uncleared"
    step: int


FlawEvent = Uncleared
