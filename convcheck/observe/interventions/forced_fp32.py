"""Makes a program train in fp32. Autocast and GradScaler are disabled, and half-precision casts and loads give fp32."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from convcheck.observe.interventions.base import Intervention
from convcheck.observe.interventions.settings import override_arguments
from convcheck.observe.listener import Update
from convcheck.observe.model import find_roots
from convcheck.observe.objects import widen_to_fp32
from convcheck.observe.source import find_running_lines, is_observer_frame
from convcheck.observe.tensors import HALF
from convcheck.observe.wrapping import around, pass_through
from convcheck.trace.events import UNDONE_CASTS, Measurement

_ORIGINAL_TO = torch.Tensor.to
_FSDP_POLICY_FIELDS = ("param_dtype", "reduce_dtype", "output_dtype")


class ForcedFp32(Intervention):
    def __init__(self, after_set_up: bool) -> None:
        self._is_waiting = after_set_up
        """Whether the cast to fp32 is deferred to the first forward, so that the model is first built as usual."""
        self._in_optimizer = False
        """True during an update. Casts there, such as Muon's to bf16, are part of the algorithm and are kept."""
        self._policy_is_widened = False

    def install(self) -> None:
        override_arguments(torch.autocast, enabled=False)
        override_arguments(torch.amp.GradScaler, enabled=False)
        self._undo_casts()

    def _undo_casts(self) -> None:
        nn.modules.module.register_module_forward_pre_hook(_widen_inputs)  # type: ignore[arg-type]
        if not self._is_waiting:
            self._widen_from_now_on()

    def _widen_from_now_on(self) -> None:
        for name in ("to", "half", "bfloat16", "type"):
            self._widen_cast(name)

        @around("set_default_dtype", torch)
        def set_default_dtype(original: Any, dtype: torch.dtype) -> None:
            original(_widen_dtype(dtype))

        torch.set_default_dtype(torch.get_default_dtype())
        hooks = nn.modules.module
        hooks.register_module_parameter_registration_hook(lambda module, name, x: _widen_in_place(x))
        hooks.register_module_buffer_registration_hook(lambda module, name, x: _widen_in_place(x))

    def module_entered(self, module: nn.Module) -> None:
        if self._is_waiting:
            self._is_waiting = False
            self._widen_from_now_on()
            for held in (x for root in find_roots() for x in (*root.parameters(), *root.buffers())):
                _widen_in_place(held)
        for tensor in (*module._parameters.values(), *module._buffers.values()):  # a loader may bypass the hooks
            _widen_in_place(tensor)
        # FSDP2 reads its policy in its first forward, and the program has imported it by then.
        policy = getattr(sys.modules.get("torch.distributed.fsdp"), "MixedPrecisionPolicy", None)
        if policy and not self._policy_is_widened:
            self._policy_is_widened = True
            for name in _FSDP_POLICY_FIELDS:
                setattr(policy, name, _widened_field(name))

    def update_begins(self, update: Update) -> None:
        self._in_optimizer = True

    def step_ends(self, step: int) -> None:
        self._in_optimizer = False

    def _widen_cast(self, name: str) -> None:
        original = getattr(torch.Tensor, name)

        def cast(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if is_observer_frame(sys._getframe(1)):
                return original(tensor, *args, **kwargs)
            # `pass_through` makes the cast count as the program's, so that probes follow the values through it.
            result = pass_through(original, tensor, *args, **kwargs)
            if getattr(result, "dtype", None) not in HALF or self._in_optimizer:
                return result
            self._note_cast()
            layout = kwargs.get("memory_format", torch.preserve_format)
            return pass_through(_ORIGINAL_TO, tensor, result.device, torch.float32, copy=True, memory_format=layout)

        setattr(torch.Tensor, name, cast)

    def _note_cast(self) -> None:
        """Called for each cast that is undone."""


class NoCasts(ForcedFp32):
    """Undoes only the explicit casts, and records their lines. Autocast and GradScaler stay on."""

    def __init__(self, emit: Callable[[Measurement], object]) -> None:
        super().__init__(after_set_up=False)
        self._emit = emit
        self._lines: dict[str, float] = {}
        self._reported = 0

    def install(self) -> None:
        self._undo_casts()

    def _note_cast(self) -> None:
        source, caller = find_running_lines()
        if line := caller or source:
            self._lines[line] = 1.0

    def step_ends(self, step: int) -> None:
        super().step_ends(step)
        if len(self._lines) > self._reported:
            self._reported = len(self._lines)
            self._emit(Measurement(probe=UNDONE_CASTS, step=step, values=dict(self._lines)))


def _widen_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    return torch.float32 if dtype in HALF else dtype


def _widened_field(name: str) -> property:
    return property(
        lambda policy: _widen_dtype(vars(policy)[name]), lambda policy, value: vars(policy).update({name: value})
    )


def _widen_in_place(tensor: torch.Tensor | None) -> None:
    """Cast to fp32 in place, because an optimizer may already hold the tensor. A quantised subclass is left alone."""
    if tensor is not None and type(tensor) in (torch.Tensor, nn.Parameter) and tensor.dtype in HALF:
        tensor.data = tensor.data.float()


def _widen_inputs(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    return None if torch.compiler.is_compiling() else tuple(widen_to_fp32(args))
