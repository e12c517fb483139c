"""Compares each leaf or near-leaf module with copies of itself, on the input that it has just received.

Errors compound through a whole model, but one module at a time can be held to a tight limit. The probe measures:

- `output` and `gradient`: a copy in the module's own precision against a copy in fp32. This finds a wrong kernel.
- `stale`: the module's real output against that of a fresh copy. This finds outdated weights in autocast's cache.
- `slope`: backward against finite differences in fp64. This finds a wrong custom backward, which fp32 would share.

A copy has its own tensors, but it shares globals and other objects with the program, and running it can change them.
So only torch's own modules are compared at once. For any other, a copy and its input are kept until the run ends.
"""

from __future__ import annotations

import copy
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch

from convcheck.observe.listener import Backward
from convcheck.observe.measure import later, relative_error
from convcheck.observe.model import module_names_and_model_labels, wrapped_attribute
from convcheck.observe.numerics.generators import RngState
from convcheck.observe.numerics.memory import is_out_of_memory
from convcheck.observe.numerics.tf32 import coarse_fp32_allowed, exact_fp32
from convcheck.observe.probes.base import Emit, Probe
from convcheck.observe.shards import is_distributed
from convcheck.observe.tensors import leaves, map_tensors
from convcheck.trace.events import Compared, Modules
from convcheck.trace.run_plan import RunPlan

Compile = Callable[..., Any]
SlopeCache = dict[object, float]
"""The slope errors of the large modules in one forward pass, by `_settings_key`."""

_FINITE_DIFFERENCE_STEP = 1e-3
_LARGE_MODULE_PARAMETERS = 2**18
"""Finite differences are too costly to repeat for each of many equal layers of this size."""
_BASE_ATTRIBUTES = set(vars(nn.Module())) - {"training"}
_MAX_POSTPONED_BYTES = 128 * 2**20
"""Once the copies that one step keeps for later are this large, only one more module of each class is kept."""


@dataclass
class _Postponed:
    """A copy of a module as it was when it ran, with its input and its output."""

    copy: _ModuleCopy
    output: torch.Tensor
    autocast: torch.dtype | None


@dataclass
class _ProbedForward:
    step: int
    rng_states: dict[int, RngState] = field(default_factory=dict)
    """The state of the generators at the start of each module that is running, by the module's `id`."""
    tried: set[object] = field(default_factory=set)
    compared: dict[int, Compared] = field(default_factory=dict)
    exceptions: dict[int, str] = field(default_factory=dict)
    slopes: SlopeCache = field(default_factory=dict)
    has_sharded_modules: bool = False
    postponed: dict[int, _Postponed] = field(default_factory=dict)
    postponed_bytes: int = 0
    has_left_out_modules: bool = False
    names: dict[int, str] = field(default_factory=dict)
    models: dict[int, str] = field(default_factory=dict)

    def take_event(self) -> Modules:
        compared = [
            replace(x, name=self.names.get(key, ""), model=self.models.get(key)) for key, x in self.compared.items()
        ]
        raised = {self.names.get(key, ""): exception for key, exception in self.exceptions.items()}
        self.compared, self.exceptions = {}, {}
        return Modules(step=self.step, modules=compared, raised=raised, has_postponed=bool(self.postponed))


class ModuleComparisonProbe(Probe):
    name = "modules"

    def __init__(self, run_plan: RunPlan, emit: Emit) -> None:
        super().__init__(run_plan, emit)
        self.due_steps = list(self.plan.module_steps)
        self._forward: _ProbedForward | None = None
        self._compile: Compile | None = None
        self._tried_backward_kernels: set[object] = set()
        self._is_compiled = False
        self._unfinished: list[_ProbedForward] = []
        self._training_pid = 0

    def compile_requested(self, compile_: Compile) -> None:
        self._is_compiled = not self.disposable
        if self.plan.compile_modules:
            self._compile = compile_

    def forward_begins(self, step: int, model: nn.Module) -> None:
        if self._forward is None and self.is_due(step):
            self._forward = _ProbedForward(step)

    def forward_abandoned(self) -> None:
        self._forward = None

    def module_begins(self, module: nn.Module) -> None:
        if self._forward and id(module) not in self._forward.tried:
            self._forward.rng_states[id(module)] = RngState.now()

    def module_ends(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if (forward := self._forward) is None or not self.is_due(forward.step):
            return
        rng_state = forward.rng_states.pop(id(module), None)
        if any(map(is_distributed, [*module.parameters(), *leaves((args, kwargs))])):
            forward.has_sharded_modules = True
            return
        # Compiling is slow, so when modules are compiled, only one module of each class is compared.
        key = type(module) if self._compile else id(module)
        if rng_state is None or key in forward.tried or not _can_compare(module, args, kwargs):
            return
        with self.isolated(forward.step):
            # A module that draws random numbers has no single right output, and cuDNN's RNG state cannot be restored.
            if not rng_state.has_advanced():
                forward.tried.add(key)
                if self._compile or all(map(_is_builtin, module.modules())):
                    self._compare(forward, id(module), module, (args, kwargs), output)
                elif (actual := _first_float_tensor(output)) is not None:
                    _postpone(forward, module, (args, kwargs), actual)

    def backward_begins(self, backward: Backward) -> None:
        step, forward, self._forward = backward.step, self._forward or _ProbedForward(backward.step), None
        if forward.compared or forward.exceptions or forward.postponed:
            forward.names, forward.models = module_names_and_model_labels()
            self.emit(forward.take_event())
            self._unfinished.append(forward)
            self._training_pid = os.getpid()
        elif forward.has_sharded_modules:
            self.give_up(step, "a copy of a sharded module would run collectives", due=False)
        elif self.is_due(step) and not self._is_compiled:
            self.give_up(step, "the program has no module that can be compared with an fp32 copy", due=False)
        self.mark_done(step)

    def run_ends(self) -> None:
        unfinished, self._unfinished = self._unfinished, []
        for forward in (x for x in unfinished if x.postponed and self._training_pid == os.getpid()):
            with self.isolated(forward.step):
                for key in list(forward.postponed):
                    kept = forward.postponed.pop(key)
                    with torch.autocast(kept.output.device.type, kept.autocast, enabled=kept.autocast is not None):
                        self._compare(forward, key, kept.copy.module, kept.copy.inputs, kept.output)
                if forward is not unfinished[-1]:  # the module may read a global that has changed since
                    forward.compared = {key: replace(x, stale=0.0) for key, x in forward.compared.items()}
                self.emit(forward.take_event())
            if forward.has_left_out_modules:
                reason = "the program's own modules are too large to copy all, so of some classes only one was compared"
                self.give_up(forward.step, reason, due=False)

    def _compare(self, forward: _ProbedForward, key: int, module: nn.Module, inputs: Any, output: Any) -> None:
        kernel = _backward_kernel_key(module, inputs[0])
        with_gradients = kernel not in self._tried_backward_kernels
        self._tried_backward_kernels.add(kernel)
        try:
            if compared := compare_module(module, inputs, output, forward.slopes, self._compile, with_gradients):
                forward.compared[key] = compared
        except (Exception, SystemExit) as error:  # one module must not keep the others from being compared
            if isinstance(error, Exception) and is_out_of_memory(error):
                raise
            forward.exceptions[key] = type(error).__name__


def _postpone(forward: _ProbedForward, module: nn.Module, inputs: Any, output: torch.Tensor) -> None:
    is_full = forward.postponed_bytes > _MAX_POSTPONED_BYTES
    if is_full and any(type(x.copy.module) is type(module) for x in forward.postponed.values()):
        forward.has_left_out_modules = True
        return
    device = output.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    with _python_dispatch._disable_current_modes(), torch.no_grad():
        duplicate = _ModuleCopy(module, inputs, None, shares_weights=False)
        forward.postponed[id(module)] = _Postponed(duplicate, output.clone(), autocast)
    tensors = [output, *module.parameters(), *module.buffers(), *filter(torch.is_tensor, leaves(inputs))]
    forward.postponed_bytes += sum(x.numel() * x.element_size() for x in tensors)


def compare_module(
    module: nn.Module,
    inputs: Any,
    output: Any,
    slopes: SlopeCache,
    compile_: Compile | None = None,
    with_gradients: bool = True,
) -> Compared | None:
    """Return the module's relative errors, or None if it has no single right output. `inputs` is (args, kwargs)."""
    actual = _first_float_tensor(output)
    if actual is None or not actual.numel():
        return None
    # The copies are hidden from the shadow step, and from activation checkpointing, which counts saved tensors.
    with (
        _python_dispatch._disable_current_modes(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x),
        torch.set_grad_enabled(with_gradients),
    ):
        return _measure_errors(module, inputs, actual.detach(), slopes, compile_)


def _measure_errors(
    module: nn.Module, inputs: Any, actual: torch.Tensor, slopes: SlopeCache, compile_: Compile | None
) -> Compared | None:
    device, rng_state = actual.device.type, RngState.now()
    is_already_fp32 = compile_ is None and _runs_in_fp32(module, inputs, device)
    same_precision = _ModuleCopy(module, inputs, None)
    with _uncached_autocast(device, enabled=True):
        output = same_precision.forward(compile_)
    if output is None or output.shape != actual.shape or rng_state.has_advanced():
        return None
    if compile_ is None and not all(map(_is_builtin, module.modules())) and not _is_repeatable(module, inputs, output):
        return None
    with _uncached_autocast(device, enabled=False):
        # An output gradient of ±2^-4 is exact in every format, and is far from both ends of fp16's range.
        shape = actual.shape if output.requires_grad else ()
        signs = torch.randint(2, shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
        seed = signs.to(actual.device) * 2.0**-4
        gradients = same_precision.backward(output, seed)
        expected, expected_gradients = (output, gradients) if is_already_fp32 else _run_in_fp32(module, inputs, seed)
        output_error = later(relative_error(output, expected))
        errors = Compared(name="", type=type(module).__name__, compiled=compile_ is not None, output=output_error)
        if gradients:
            # The gradients are compared as one vector, so that a tensor whose true gradient is zero cannot dominate.
            errors.gradient = later(relative_error(_concatenate(gradients), _concatenate(expected_gradients)))
        if module._parameters and not list(module.buffers()) and compile_ is None:
            errors.stale = later(relative_error(actual, output))
        if gradients and not _is_builtin(module):
            if (key := _settings_key(module)) not in slopes:
                slopes[key] = _measure_slope_error(module, inputs, seed)
            errors.slope = slopes[key]
    return errors


class _ModuleCopy:
    """A copy of a module and of its inputs, cast to `dtype` if one is given. It has none of the module's hooks."""

    def __init__(self, module: nn.Module, inputs: Any, dtype: torch.dtype | None, shares_weights: bool = True) -> None:
        self.leaves: list[torch.Tensor] = []
        """The copied parameters and inputs that require gradients."""
        self._dtype, self._shares_weights = dtype, shares_weights
        self.module = self._copy_module(module)
        self.inputs = map_tensors(self._copy_tensor, inputs)

    def forward(self, compile_: Compile | None = None) -> torch.Tensor | None:
        args, kwargs = map_tensors(torch.clone, self.inputs)
        forward = compile_(self.module.forward) if compile_ else self.module.forward
        return _first_float_tensor(forward(*args, **kwargs))

    def backward(self, output: torch.Tensor, seed: torch.Tensor) -> list[torch.Tensor]:
        if not output.requires_grad:
            return []
        return [x.to_dense() for x in torch.autograd.grad(output, self.leaves, seed.to(output), materialize_grads=True)]

    def _copy_tensor(self, tensor: torch.Tensor, share_memory: bool = False) -> torch.Tensor:
        dtype = self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype
        duplicate = tensor.detach().to(dtype, copy=not share_memory)
        if tensor.requires_grad:
            self.leaves.append(duplicate.requires_grad_())
        return duplicate

    def _copy_module(self, module: nn.Module) -> nn.Module:
        duplicate = object.__new__(type(module))
        for key, value in vars(module).items():
            if key.endswith(("_hooks", "_hooks_with_kwargs", "_hooks_always_called")) and isinstance(value, dict):
                value = type(value)()
            elif key in ("_parameters", "_buffers", "_modules", "_flat_weights"):
                value = copy.copy(value)
            else:
                value = map_tensors(torch.clone, value)
            vars(duplicate)[key] = value
        # These layers only read their weights, which are large, so the copy shares them. The fp64 copy perturbs them.
        only_reads = type(module) in (nn.Linear, nn.Conv2d, nn.Embedding) and getattr(module, "max_norm", None) is None
        shares_weights = self._shares_weights and only_reads and self._dtype != torch.float64
        tables: list[tuple[Any, bool]] = [(duplicate._parameters, shares_weights), (duplicate._buffers, False)]
        for table, share_memory in tables:
            table.update({key: self._copy_tensor(x, share_memory) for key, x in table.items() if x is not None})
        duplicate._modules.update({key: self._copy_module(x) for key, x in module._modules.items() if x is not None})
        return duplicate


def _run_in_fp32(module: nn.Module, inputs: Any, seed: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    in_fp32 = _ModuleCopy(module, inputs, torch.float32)
    with exact_fp32():
        output = in_fp32.forward()
        assert output is not None
        return output, in_fp32.backward(output, seed)


def _measure_slope_error(module: nn.Module, inputs: Any, seed: torch.Tensor) -> float:
    """Move each tensor along its gradient, and return the worst relative error of the predicted change in output."""
    try:
        in_fp64 = _ModuleCopy(module, inputs, torch.float64)
        output = in_fp64.forward()
        assert output is not None
        worst = 0.0
        for leaf, gradient in zip(in_fp64.leaves, in_fp64.backward(output, seed), strict=True):
            size = leaf.detach().square().mean().sqrt().clamp_min(1e-2)
            step = gradient * (_FINITE_DIFFERENCE_STEP * size / gradient.square().mean().sqrt().clamp_min(1e-30))
            ends = []
            for multiple in (1, -2):  # one step forwards, and then to one step behind the start
                leaf.data.add_(step, alpha=multiple)
                with torch.no_grad():
                    moved = in_fp64.forward()
                assert moved is not None
                ends.append((moved * seed).sum())
            leaf.data.add_(step)
            predicted, measured = float((gradient * step).sum()), float(ends[0] - ends[1]) / 2
            if max(abs(predicted), abs(measured)) > 1e-6 * float(output.detach().norm()):
                worst = max(worst, abs(predicted - measured) / max(abs(measured), 1e-30))
        return worst
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return 0.0  # the module cannot run in fp64


def _can_compare(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Return whether the module is a leaf or near-leaf, takes only tensors and scalars, and is safe to copy."""
    children = list(module.children())
    is_small = not children or (bool(module._parameters) and len(children) == 1 and not list(children[0].children()))
    has_plain_inputs = all(x is None or isinstance(x, (torch.Tensor, int, float, str)) for x in leaves((args, kwargs)))
    # A copy would call the original through a bound method, such as the `update` of a torchmetrics object.
    methods = (inspect.unwrap(x) for x in vars(module).values() if inspect.isroutine(x))
    calls_original = "forward" in vars(module) or any(getattr(x, "__self__", None) is module for x in methods)
    is_generated = isinstance(module, torch.fx.GraphModule) or type(module).__module__.startswith("torch._")
    is_excluded = calls_original or is_generated or wrapped_attribute(module) or getattr(module, "inplace", False)
    return is_small and has_plain_inputs and not is_excluded


def _is_builtin(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def _is_repeatable(module: nn.Module, inputs: Any, output: torch.Tensor) -> bool:
    """Return False for a module that counts its calls, or that draws from a generator of its own."""
    with _uncached_autocast(output.device.type, enabled=True):
        second_output = _ModuleCopy(module, inputs, None).forward()
    return second_output is not None and torch.equal(second_output.nan_to_num(), output.nan_to_num())


def _runs_in_fp32(module: nn.Module, inputs: Any, device: str) -> bool:
    """Return whether an fp32 copy would do exactly the same arithmetic as the module."""
    tensors = [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, leaves(inputs))]
    all_fp32 = all(x.dtype == torch.float32 or not x.is_floating_point() for x in tensors)
    return all_fp32 and not torch.is_autocast_enabled(device) and not coarse_fp32_allowed()


def _settings_key(module: nn.Module) -> object:
    """Return a key that is equal for large modules which differ only in the values of their tensors."""
    shapes = tuple((x.shape, x.requires_grad) for x in module.parameters())
    if sum(shape.numel() for shape, _ in shapes) < _LARGE_MODULE_PARAMETERS or module._modules:
        return object()
    settings = (x for key, x in vars(module).items() if key not in _BASE_ATTRIBUTES)
    return type(module), shapes, tuple(x if isinstance(x, (int, float, str)) else id(x) for x in settings)


def _backward_kernel_key(module: nn.Module, args: Any) -> object:
    """Return a key that is equal for torch's own modules which run the same backward kernel, and otherwise unique."""
    if not _is_builtin(module):
        return object()
    tensors = [*module.parameters(), *filter(torch.is_tensor, leaves(args))]
    layouts = tuple((x.shape, x.dtype, x.requires_grad) for x in tensors)
    autocast = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    return type(module), module.extra_repr(), layouts, autocast


@contextmanager
def _uncached_autocast(device: str, enabled: bool) -> Iterator[None]:
    """Set autocast's flags directly. Leaving a `torch.autocast` block can clear its cache, which hides stale casts."""
    was_enabled, was_cached = torch.is_autocast_enabled(device), torch.is_autocast_cache_enabled()
    torch.set_autocast_enabled(device, enabled and was_enabled)
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, was_enabled)
        torch.set_autocast_cache_enabled(was_cached)


def _first_float_tensor(output: Any) -> torch.Tensor | None:
    return next((x for x in leaves(output) if isinstance(x, torch.Tensor) and x.is_floating_point()), None)


def _concatenate(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([x.float().reshape(-1) for x in tensors])
