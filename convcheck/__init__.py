"""Does mixed-precision PyTorch training still converge as fp32 does? If not, where and why."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from convcheck.core.errors import ConvcheckError
from convcheck.trace.calls import log, log_scale

if TYPE_CHECKING:
    from convcheck.api.refresh import refresh
    from convcheck.api.run import run
    from convcheck.core.findings import Finding
    from convcheck.core.results import CaseResult, Results, SuiteResult

__version__ = "0.1.0"
__all__ = [
    "CaseResult",
    "ConvcheckError",
    "Finding",
    "Results",
    "SuiteResult",
    "__version__",
    "log",
    "log_scale",
    "refresh",
    "run",
]

# Imported on first use: a training program may import this package where its dependencies are not installed.
_LAZY = {
    "run": "api.run",
    "refresh": "api.refresh",
    "Finding": "core.findings",
    **dict.fromkeys(("CaseResult", "Results", "SuiteResult"), "core.results"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'convcheck' has no attribute {name!r}")
        return getattr(importlib.import_module(f"convcheck.{_LAZY[name]}"), name)
