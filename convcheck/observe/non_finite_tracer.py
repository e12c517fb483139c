"""Watches every operator, to find the one that first made an inf or a NaN."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from convcheck.observe.model import module_names
from convcheck.observe.source import called_by_observer, find_running_lines
from convcheck.observe.tensors import HALF, dtype_name, in_fake_mode, leaves, map_leaves, map_tensors
from convcheck.trace.events import Origin

_FINITE, _INF, _NAN = range(3)
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "fsdp")
_OVERWRITERS = ("copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_", "exponential_")


def _state(value: Any) -> int:
    if isinstance(value, float):
        value = torch.tensor(value, dtype=torch.float64)
    if not isinstance(value, torch.Tensor) or not value.is_floating_point() or value.layout != torch.strided:
        return _FINITE
    if value.element_size() == 1:  # fp8 has no isfinite
        value = value.float()
    return _FINITE if value.is_meta or value.isfinite().all() else _NAN if value.isnan().any() else _INF


class NonFiniteTracer(TorchDispatchMode):
    def __init__(self, step: int, emit: Callable[[Origin], object]) -> None:
        super().__init__()
        self._step, self._emit = step, emit
        self._names = module_names()
        self._stack: list[str] = []
        self._history: list[tuple[int, str | None]] = [(-1, None)]
        """Which module was running from each autograd sequence number on."""
        self._tensors: dict[int, str] | None = None
        self._found: dict[str, dict[str, Any]] = {}
        self._auxiliary: dict[int, torch.Tensor] = {}
        """What forward kernels left for their backward, by address. It is held, so that the address is not reused."""
        self._finished = False

    def entering(self, module: nn.Module) -> None:
        self._stack.append(self._names.get(id(module), type(module).__name__))
        self._history.append((torch.autograd._get_sequence_nr(), self._stack[-1]))

    def leaving(self) -> None:
        del self._stack[-1:]
        self._history.append((torch.autograd._get_sequence_nr(), self._stack[-1] if self._stack else None))

    def in_optimizer(self, names: dict[int, str]) -> None:
        self._tensors = names

    def finish(self) -> None:
        # From finite inputs if there is such an operator; else a NaN from infinities; else whatever passed one on.
        found = next((self._found[kind] for kind in ("made", "worsened", "passed on") if kind in self._found), None)
        if found and not self._finished:
            with _disable_current_modes():
                self._emit(Origin(step=self._step, **found))
        self._finished = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if in_fake_mode():
            return func(*args, **kwargs)
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # a subclass comes back here with the plain tensors inside it
        name = func.overloadpacket.__name__
        # Fresh memory is filled with NaN under deterministic algorithms, which is nobody's fault.
        if self._finished or "made" in self._found or "empty" in name or "resize" in name or func.is_view:
            return func(*args, **kwargs)
        if func.namespace in _COLLECTIVES or called_by_observer(own_frames=1):  # a collective's result comes later
            return func(*args, **kwargs)
        read = leaves((args[name in _OVERWRITERS :], {k: v for k, v in kwargs.items() if k != "out"}))
        before = max((_state(x) for x in read if not self._is_auxiliary(x)), default=_FINITE)
        written = leaves(args[0]) if name.endswith("_") else []
        clean = [x for x in written if _state(x) == _FINITE]
        result = func(*args, **kwargs)
        outputs = [x for x in [*written, *leaves(self._main_part(result))] if isinstance(x, torch.Tensor)]
        overwritten = [x for x in clean if _state(x) != _FINITE]
        after = max(map(_state, outputs), default=_FINITE)
        # Attention's scores hold -inf by design, and others among them can still overflow.
        beside_mask = before == _INF and not written and _more_than_when_wider(func, args, kwargs, outputs)
        kind = (
            "made"
            if before == _FINITE < after or beside_mask
            else "worsened"
            if before < after
            else "passed on"
            if overwritten
            else None
        )
        if kind and kind not in self._found:
            worst = overwritten[0] if overwritten else max(outputs, key=_state)
            self._found[kind] = {
                **self._place(worst),
                "operator": f"aten.{name}",
                "value": "NaN" if after == _NAN else "inf",
                "dtype": dtype_name(worst.dtype),
                "from_finite": kind == "made",
                "overflow": kind == "made" and (bool(written) or beside_mask or _finite_when_wider(func, args, kwargs)),
            }
        return result

    def _main_part(self, result: Any) -> Any:
        """A forward kernel's further results may hold inf by design: efficient attention pads its logsumexp so."""
        if not isinstance(result, tuple) or torch._C._current_autograd_node():
            return result
        self._auxiliary.update((x.data_ptr(), x) for x in result[1:] if _state(x) != _FINITE and torch.is_tensor(x))
        return result[0]

    def _is_auxiliary(self, value: Any) -> bool:
        return torch.is_tensor(value) and value.layout == torch.strided and value.data_ptr() in self._auxiliary

    def _place(self, tensor: torch.Tensor) -> dict[str, Any]:
        if node := torch._C._current_autograd_node():
            at = bisect.bisect_right(self._history, node._sequence_nr(), key=lambda entry: entry[0])
            return {"phase": "backward", "module": self._history[at - 1][1]}
        lines = dict(zip(("source", "caller"), find_running_lines(), strict=True))  # backward has no line of its own
        if self._tensors is not None:
            return {"phase": "optimizer", "module": self._tensors.get(id(tensor)), **lines}
        return {"phase": "forward", "module": self._stack[-1] if self._stack else None, **lines}


def _widened(func: Any, args: Any, kwargs: Any) -> list[Any]:
    args, kwargs = map_tensors(lambda x: x.double() if x.is_floating_point() else x, (args, kwargs))
    args, kwargs = map_leaves(
        lambda x: torch.float64 if isinstance(x, torch.dtype) and x in HALF else x, (args, kwargs)
    )
    return leaves(func(*args, **kwargs))


def _finite_when_wider(func: Any, args: Any, kwargs: Any) -> bool:
    """True for an overflow; false for a value outside the operator's domain, such as the logarithm of 0."""
    try:
        return all(_state(x) == _FINITE for x in _widened(func, args, kwargs))
    except RuntimeError:
        return True


def _more_than_when_wider(func: Any, args: Any, kwargs: Any, outputs: list[torch.Tensor]) -> bool:
    """Whether its result has +inf where fp64 has a number. A -inf more is one more masked score."""
    if not outputs or outputs[0].dtype not in HALF or _state(outputs[0]) != _INF or not outputs[0].isposinf().any():
        return False
    try:
        return bool((outputs[0].isposinf() & _widened(func, args, kwargs)[0].isfinite()).any())
    except RuntimeError:
        return False
