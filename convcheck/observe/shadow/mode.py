"""Sees every operator that the program runs, and hands it to the parts of the shadow step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from convcheck.observe.numerics.kernels import count_work_as
from convcheck.observe.numerics.memory import is_out_of_memory, without_nan_fill
from convcheck.observe.shadow.call import Call, Finish
from convcheck.observe.shadow.changes import Changes
from convcheck.observe.shadow.float8 import Float8
from convcheck.observe.shadow.fp32_lane import Fp32Lane
from convcheck.observe.shadow.ranges import Ranges
from convcheck.observe.shadow.sites import Sites
from convcheck.observe.shadow.store import Budget
from convcheck.observe.shadow.values import Values
from convcheck.observe.source import called_by_observer
from convcheck.observe.tensors import in_fake_mode
from convcheck.observe.wrapping import Probing, pass_through


@functools.cache
def _is_only_composite(operator: Any) -> bool:
    keys, has = torch._C.DispatchKey, operator.has_kernel_for_dispatch_key
    return operator.namespace == "aten" and has(keys.CompositeImplicitAutograd) and not has(keys.CPU)


@functools.cache
def _is_view(operator: Any) -> bool:
    return bool(operator.is_view) or torch.Tag.inplace_view in operator.tags


class ShadowMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, on_read: Callable[[], None]) -> None:
        super().__init__()
        self.sites, budget = Sites(), Budget()
        self.values, self.fp32_lane = Values(self.sites, budget), Fp32Lane(self.sites, budget)
        self.changes, self.float8, self.ranges = Changes(self.sites), Float8(self.sites), Ranges(self.sites)
        self.carries_values, self.carries_fp32 = True, False
        """Whether the local lane is on, and the fp32 lane. Each costs several times the step itself."""
        self.follows_changes = True
        self.operators = 0
        self.raised: set[str] = set()
        self.out_of_memory = False
        self._on_read = on_read

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if in_fake_mode():
            return pass_through(func, *args, **kwargs)
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented  # a subclass comes back here with the plain tensors inside it
        if not hasattr(func, "overloadpacket") or Probing.active or self.out_of_memory:
            return pass_through(func, *args, **kwargs)
        # In inference mode and inside a subclass, autograd has not split operators such as linear into their parts.
        if torch.is_inference_mode_enabled() or _is_only_composite(func):
            with self:
                if (result := pass_through(func.decompose, *args, **kwargs)) is not NotImplemented:
                    return result
        is_read = func is torch.ops.aten._local_scalar_dense.default
        follows_changes = self.follows_changes and self.sites.phase not in ("set-up", "backward")
        if _is_view(func) or (called_by_observer() and not is_read):
            return pass_through(func, *args, **kwargs)

        call = Call(func, args, kwargs)
        finishes: list[Finish] = []
        emulated = None
        with self._apart(call, self._lose_local_shadow):
            has_fp8 = self.float8.concerns(call)
            needs_sites = self.carries_values or self.carries_fp32 or self.ranges.is_on or has_fp8
            if needs_sites and self.sites.phase == "forward":
                self.sites.note_node(call.name)
            if self.ranges.concerns(call):
                finishes.append(functools.partial(self.ranges.measure, call))
            if has_fp8:
                emulated = self.float8.matmul(call)
                finishes.append(self.float8.before(call))
            if self.carries_values and self.values.concerns(call):
                self.operators += 1
                finishes.append(self.values.before(call))
            if follows_changes:
                finishes.append(self.changes.before(call))
        finish_in_fp32 = None
        if self.carries_fp32:
            with self._apart(call, self.fp32_lane.cannot_follow):
                finish_in_fp32 = self.fp32_lane.before(call) if self.fp32_lane.concerns(call) else None
        with count_work_as(emulated):
            result = pass_through(func, *args, **kwargs)
        with self._apart(call, self._lose_local_shadow):
            for finish in finishes:
                finish(result)
        if finish_in_fp32:
            with self._apart(call, self.fp32_lane.cannot_follow):
                finish_in_fp32(result)
        if is_read:
            self._on_read()
        return result

    def _lose_local_shadow(self, call: Call) -> None:
        self.raised.add(f"aten.{call.name}")
        self.values.forget(call.written)

    @contextmanager
    def _apart(self, call: Call, on_error: Callable[[Call], None]) -> Iterator[None]:
        """An operator that has no fp32 form costs only its own shadow."""
        Probing.active = True
        try:
            with without_nan_fill():
                yield
        except Exception as error:
            self.out_of_memory |= is_out_of_memory(error)
            on_error(call)
        finally:
            Probing.active = False
