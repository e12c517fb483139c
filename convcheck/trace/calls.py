"""The optional calls by which a program adds to its trace. Outside convcheck they do nothing."""

from __future__ import annotations

from typing import Protocol, SupportsFloat


class Listener(Protocol):
    def log_metrics(self, values: dict[str, SupportsFloat]) -> None: ...
    def log_scale(self, scale: float, skipped: bool) -> None: ...
    def log_compute(self, dtype: str, multiply_adds: float) -> None: ...
    def note(self, facts: dict[str, str | int]) -> None: ...
    def refuse(self, cause: str, message: str) -> None: ...


_listener: Listener | None = None


def listen(listener: Listener) -> None:
    global _listener
    _listener = listener


def log(**metrics: SupportsFloat) -> None:
    """Record metrics, such as `held_out_loss=0.4`, at the latest step, for comparison with the baseline."""
    if _listener:
        _listener.log_metrics(metrics)


def log_scale(scale: SupportsFloat, skipped: bool = False) -> None:
    """Report a hand-written scaler once a step, after backward: the scale it used, and whether it skips the step."""
    if _listener:
        _listener.log_scale(float(scale), bool(skipped))


def log_compute(dtype: str, multiply_adds: float) -> None:
    """Report matmul or convolution work that ran outside torch's kernels, with its operands' dtype ("float16")."""
    if _listener:
        _listener.log_compute(dtype, multiply_adds)


def note(**facts: str | int) -> None:
    """Add facts about the run to the report. A later value replaces an earlier one."""
    if _listener:
        _listener.note(facts)


def refuse(cause: str, message: str) -> None:
    """Report that the program will not train as it was set up. The case fails with this cause, instead of an error."""
    if _listener:
        _listener.refuse(cause, message)
