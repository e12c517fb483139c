"""Runs copies of a module, as it is and in fp32, and measures how far their outputs and gradients are apart."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch

from convcheck.observe.measure import later, relative_error
from convcheck.observe.model import wrapped_attribute
from convcheck.observe.numerics.generators import RngState
from convcheck.observe.numerics.memory import is_out_of_memory
from convcheck.observe.numerics.tf32 import coarse_fp32_allowed, exact_fp32
from convcheck.observe.purity import is_pure
from convcheck.observe.tensors import leaves, map_tensors
from convcheck.trace.events import Compared

_NUDGE = 1e-3
_LARGE = 2**18
"""Parameters. Finite differences of so large a module cost too much to take for each layer that is like it."""
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training"}
Slopes = dict[object, float]
"""The slope errors of one forward's large modules, by their kind."""


def can_compare(module: nn.Module, args: Any, kwargs: Any) -> bool:
    """Small modules only, since errors compound through large ones; and only those that are safe to run twice."""
    children = list(module.children())
    small = not children or (bool(module._parameters) and len(children) == 1 and not list(children[0].children()))
    plain = all(x is None or isinstance(x, (torch.Tensor, bool, int, float, str)) for x in leaves((args, kwargs)))
    special = "forward" in vars(module) or wrapped_attribute(module) or isinstance(module, torch.fx.GraphModule)
    special = special or any(_is_bound(value, module) for value in vars(module).values())
    compilers_own = type(module).__module__.startswith("torch._")
    return small and plain and not special and not compilers_own and not getattr(module, "inplace", False)


def _is_bound(value: Any, module: nn.Module) -> bool:
    """A copy of the module would call the original through it, as a torchmetrics object does through `update`."""
    return inspect.isroutine(value) and getattr(inspect.unwrap(value), "__self__", None) is module


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def _only_reads_parameters(module: nn.Module) -> bool:
    """These hold the largest tensors, whose copies would cost more than their forwards."""
    return type(module) in (nn.Linear, nn.Conv2d, nn.Embedding) and getattr(module, "max_norm", None) is None


def _kind_of(module: nn.Module) -> object:
    """Equal for large modules that differ only in their tensors' values."""
    shapes = tuple((x.shape, x.requires_grad) for x in module.parameters())
    if sum(shape.numel() for shape, _ in shapes) < _LARGE or module._modules:
        return object()
    own = (x for key, x in vars(module).items() if key not in _OF_EVERY_MODULE)
    return type(module), shapes, tuple(x if isinstance(x, (int, float, str)) else id(x) for x in own)


def kernel_of(module: nn.Module, args: Any) -> object:
    """Equal for two of torch's own modules that run the same backward kernel. Any other module is like no other."""
    if not _is_stock(module):
        return object()
    tensors = [*module.parameters(), *(x for x in leaves(args) if isinstance(x, torch.Tensor))]
    layouts = tuple((x.shape, x.dtype, x.requires_grad) for x in tensors)
    return (
        type(module),
        module.extra_repr(),
        layouts,
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_enabled("cuda"),
    )


class _Run:
    """A forward of a copy of the module on copies of its inputs. Nothing of the original is changed."""

    def __init__(self, module: nn.Module, inputs: Any, dtype: torch.dtype | None) -> None:
        self.leaves: list[torch.Tensor] = []
        self._dtype = dtype
        self._shares = dtype != torch.float64  # finite differences move the weights
        self._module = self._copy(module)
        self._inputs = map_tensors(self._leaf, inputs)

    def _leaf(self, tensor: torch.Tensor, shared: bool = False) -> torch.Tensor:
        dtype = self._dtype if self._dtype and tensor.is_floating_point() else tensor.dtype
        fresh = tensor.detach().to(dtype, copy=not shared)
        if tensor.requires_grad:
            self.leaves.append(fresh.requires_grad_())
        return fresh

    def _copy(self, module: nn.Module) -> nn.Module:
        duplicate = object.__new__(type(module))
        for key, value in vars(module).items():
            if key.endswith(("_hooks", "_hooks_with_kwargs", "_hooks_always_called")) and isinstance(value, dict):
                value = type(value)()  # the program's hooks are not to hear of this
            elif key in ("_parameters", "_buffers", "_modules", "_flat_weights"):
                value = copy.copy(value)
            else:
                value = map_tensors(torch.clone, value)
            vars(duplicate)[key] = value
        stores: list[Any] = [duplicate._parameters, duplicate._buffers]
        for store, shared in zip(stores, (self._shares and _only_reads_parameters(module), False), strict=True):
            store.update({key: self._leaf(x, shared) for key, x in store.items() if x is not None})
        duplicate._modules.update(
            {key: self._copy(child) for key, child in module._modules.items() if child is not None}
        )
        return duplicate

    def forward(self, compile_: Callable[..., Any] | None = None) -> torch.Tensor | None:
        args, kwargs = map_tensors(torch.clone, self._inputs)
        forward = compile_(self._module.forward) if compile_ else self._module.forward
        return _first_float(forward(*args, **kwargs))

    def backward(self, output: torch.Tensor, seed: torch.Tensor) -> list[torch.Tensor]:
        if not output.requires_grad:
            return []
        return [x.to_dense() for x in torch.autograd.grad(output, self.leaves, seed.to(output), materialize_grads=True)]


def _first_float(output: Any) -> torch.Tensor | None:
    return next((x for x in leaves(output) if isinstance(x, torch.Tensor) and x.is_floating_point()), None)


@contextmanager
def _autocast(device: str, enabled: bool) -> Iterator[None]:
    # Set directly: torch.autocast's exit can clear the program's cache of casts, and so hide a fault.
    before = torch.is_autocast_enabled(device), torch.is_autocast_cache_enabled()
    torch.set_autocast_enabled(device, enabled and before[0])
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_cache_enabled(before[1])


def compare(
    module: nn.Module, inputs: Any, output: Any, compile_: Callable[..., Any] | None, gradients: bool, slopes: Slopes
) -> Compared | None:
    """Relative errors of the module's output and gradients. None for a module that has no single right output."""
    actual = _first_float(output)
    if actual is None or not actual.numel():
        return None
    # Activation checkpointing counts the tensors that are saved and the operators that run inside it.
    with (
        _python_dispatch._disable_current_modes(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x),
        torch.set_grad_enabled(gradients),
    ):
        return _compare(module, inputs, actual.detach(), compile_, slopes)


def _compare(module: nn.Module, inputs: Any, actual: torch.Tensor, compile_: Any, slopes: Slopes) -> Compared | None:
    device, generators = actual.device.type, RngState.now()
    same, is_exact = _Run(module, inputs, None), compile_ is None and _runs_in_fp32(module, inputs, device)
    with _autocast(device, True):
        again = same.forward(compile_)
    if again is None or again.shape != actual.shape or generators.has_advanced():
        return None  # a module that draws random numbers gives another output each time
    if compile_ is None and not is_pure(module) and not _repeats(module, inputs, again):
        return None
    with _autocast(device, False):
        # Signs are exact in every format. The size keeps fp16 gradients clear of both ends of its range.
        shape = actual.shape if again.requires_grad else ()
        signs = torch.randint(2, shape, generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
        seed = signs.to(actual.device) * 2.0**-4
        gradients = same.backward(again, seed)
        expected, expected_gradients = (again, gradients) if is_exact else _in_fp32(module, inputs, seed)
        pairs = list(zip(gradients, expected_gradients, strict=True))
        distance = later(relative_error(again, expected))
        errors = Compared(name="", type=type(module).__name__, compiled=compile_ is not None, output=distance)
        if pairs:
            # Taken together, so that a tensor whose true gradient is zero counts for nothing.
            got, wanted = (torch.cat([x.float().reshape(-1) for x in side]) for side in zip(*pairs, strict=True))
            errors.gradient = later(relative_error(got, wanted))
        if module._parameters and not list(module.buffers()) and compile_ is None:
            errors.stale = later(relative_error(actual, again))
        if pairs and not _is_stock(module):
            if (kind := _kind_of(module)) not in slopes:
                slopes[kind] = _slope_error(module, inputs, seed)
            errors.slope = slopes[kind]
    return errors


def _runs_in_fp32(module: nn.Module, inputs: Any, device: str) -> bool:
    """Then its fp32 copy would do the very same arithmetic."""
    tensors = [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, leaves(inputs))]
    is_wide = all(x.dtype == torch.float32 or not x.is_floating_point() for x in tensors)
    return is_wide and not torch.is_autocast_enabled(device) and not coarse_fp32_allowed()


def _in_fp32(module: nn.Module, inputs: Any, seed: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
    exact = _Run(module, inputs, torch.float32)
    with exact_fp32():
        output = exact.forward()
        assert output is not None
        return output, exact.backward(output, seed)


def _repeats(module: nn.Module, inputs: Any, output: torch.Tensor) -> bool:
    """One that counts its calls, or draws from a generator of its own, has no single right output."""
    with _autocast(output.device.type, True):
        once_more = _Run(module, inputs, None).forward()
    return once_more is not None and torch.equal(once_more.nan_to_num(), output.nan_to_num())


def _slope_error(module: nn.Module, inputs: Any, seed: torch.Tensor) -> float:
    """Backward against finite differences in fp64: a hand-written backward is just as wrong in an fp32 copy."""
    try:
        run = _Run(module, inputs, torch.float64)
        output = run.forward()
        assert output is not None
        worst = 0.0
        for leaf, gradient in zip(run.leaves, run.backward(output, seed), strict=True):
            size = leaf.detach().square().mean().sqrt().clamp_min(1e-2)
            nudge = gradient * (_NUDGE * size / gradient.square().mean().sqrt().clamp_min(1e-30))
            ends = []
            for move in (1, -2):
                leaf.data.add_(nudge, alpha=move)
                with torch.no_grad():
                    moved = run.forward()
                assert moved is not None
                ends.append((moved * seed).sum())
            leaf.data.add_(nudge)
            predicted, measured = float((gradient * nudge).sum()), float(ends[0] - ends[1]) / 2
            if max(abs(predicted), abs(measured)) > 1e-6 * float(output.detach().norm()):
                worst = max(worst, abs(predicted - measured) / max(abs(measured), 1e-30))
        return worst
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return 0.0  # it has no fp64 form
