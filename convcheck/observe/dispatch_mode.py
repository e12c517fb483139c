"""The observer's one `TorchDispatchMode`, which passes every ATen operator that the program runs to a handler.

    def handler(call: OperatorCall) -> Any:
        print(call.name, [x.dtype for x in call.inputs])
        return call.run()

    with OperatorMode(handler):
        loss = model(batch)

The shadow step and the search for the first inf or NaN use it. A dispatch mode slows every operator down, so it is
entered for only a few steps. To observe a few operators in every step without that cost, use `dispatch.py`.

The program gets the results of its own kernels. But under any mode, torch computes a few operators by other formulas,
which may differ in the last bit: the derivatives of `prod` and of `masked_fill`'s value, and `eigvalsh` and `svdvals`
without gradients. So only runs with the same probes, or with none, may be expected to agree bit for bit.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch

from convcheck.observe.graph import running_node
from convcheck.observe.numerics.operators import find_operator
from convcheck.observe.source import called_by_observer
from convcheck.observe.tensors import HALF, in_fake_mode, map_leaves
from convcheck.observe.wrapping import Probing, around, pass_through

Dtypes = tuple[torch.dtype, ...]
Substitute = Callable[[torch.Tensor], torch.Tensor]
"""Maps an input of an operator to the tensor that takes its place when the operator is recomputed."""

_READ = "_local_scalar_dense"
_NO_ARITHMETIC = ("set_", "_amp_", "record_stream", "fake_quantize", "_obs_fq_", "unique")
"""Parts of the names of operators that have no rounding error to measure."""
_ROUNDING = {"floor", "ceil", "round", "trunc", "frac", "sign", "sgn", "floor_divide", "remainder", "fmod", "heaviside"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "bucketize", "searchsorted"}
_PIECEWISE = ("threshold", "hardtanh", "leaky_relu", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "elu")
_PIECEWISE_BACKWARDS = {f"{name}_backward" for name in (*_PIECEWISE, "_prelu_kernel", "rrelu_with_noise")}

# This module must be importable even if torch removes the class. Callers check `private.py` before entering the mode.
_TorchDispatchMode: Any = getattr(_python_dispatch, "TorchDispatchMode", object)


class OperatorMode(_TorchDispatchMode):  # type: ignore[misc]
    """Calls the handler in place of each operator that computes values for the program, on plain tensors.

    Operators on fake tensors, the observer's own measurements and, by default, views bypass the handler.
    """

    supports_higher_order_operators = True

    def __init__(self, handler: Callable[[OperatorCall], Any], with_views: bool = False) -> None:
        super().__init__()
        self._handler, self._with_views = handler, with_views
        self._thread: int | None = None
        """The thread that last called `switch`. Each thread has a stack of modes of its own."""

    def switch(self, on: bool, above_others: bool = False) -> None:
        """Enter or leave the mode, wherever the program is. Inside a mode of the program's own, or backward, do not.

        With `above_others`, it may lie on top of another `OperatorMode`, which cannot be switched until it has left.
        """
        modes = _python_dispatch._get_current_dispatch_mode_stack()
        if above_others and modes not in ([], [self]) and all(isinstance(x, OperatorMode) for x in modes):
            if on and self not in modes and not running_node():
                self.__enter__()
            elif not on and modes[-1] is self:
                self.__exit__(None, None, None)
            return
        if modes != ([] if on else [self]) or running_node():
            return
        if self._thread is None:
            around("__exit__", torch.inference_mode)(self._after_inference_mode)
        self._thread = threading.get_ident()
        self._toggle()

    def _toggle(self) -> None:
        if _python_dispatch._get_current_dispatch_mode_stack():
            self.__exit__(None, None, None)
        else:
            self.__enter__()

    def _after_inference_mode(self, original: Any, *args: Any) -> None:
        """The block restores the dispatch keys that it found, which are wrong if the mode was switched inside it."""
        original(*args)
        if self._thread == threading.get_ident() and _python_dispatch._get_current_dispatch_mode_stack() in (
            [],
            [self],
        ):
            self._toggle()
            self._toggle()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if in_fake_mode():
            return pass_through(func, *args, **kwargs)
        # A subclass with no dispatch of its own, such as a lazy module's parameter, has nothing to unwrap.
        if types and any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # the subclass unwraps itself, and its plain tensors come back here
        if not hasattr(func, "overloadpacket") or Probing.active:
            return pass_through(func, *args, **kwargs)
        facts = _describe(func)
        # In inference mode and inside a subclass, autograd has not split operators such as linear into their parts.
        if facts.is_composite and all(x.layout == torch.strided and not x.is_nested for x in _list_tensors(args)):
            with self:  # `decompose` would prefer a Python version of the operator, which rounds differently
                return pass_through(func._op_dk, _find_composite_key(func), *args, **kwargs)
        # `convcheck.log` calls `.item()` on the program's behalf, so `.item()` is always attributed to the program.
        if (facts.is_view and not self._with_views) or (facts.name != _READ and called_by_observer()):
            return pass_through(func, *args, **kwargs)
        return self._handler(OperatorCall(func, args, kwargs))


def without_modes() -> Any:
    """Return a context in which operators skip every dispatch mode. The observer's measurements are faster there."""
    return _python_dispatch._disable_current_modes()


class OperatorCall:
    """One call of an ATen operator, which can be run as it is or recomputed in a wider dtype."""

    def __init__(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        facts = _describe(operator)
        self.name, self._written_names = facts.name, facts.written_names
        self.arguments = dict(zip(facts.argument_names, args, strict=False), **kwargs)
        self.inputs = _list_tensors(self.arguments.values())
        self.written = self._find_written(self.arguments)
        """The inputs that the operator modifies in place."""

    def run(self) -> Any:
        return pass_through(self.operator, *self.args, **self.kwargs)

    def recompute(
        self, substitute: Substitute, narrow: Dtypes = HALF, wide: torch.dtype = torch.float32
    ) -> list[torch.Tensor]:
        """Run the operator on `substitute(x)` for each input x, and return its output tensors.

        A `dtype=` argument that is one of `narrow` becomes `wide`. None of the program's tensors is modified.
        """

        def convert(name: str, value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return wide if value in narrow else value
            if not isinstance(value, torch.Tensor):
                return False if name == "half_to_float" else value
            tensor = substitute(value)
            # BatchNorm's schema does not declare that it writes to its running statistics.
            return tensor.clone() if name in self._written_names or name.startswith("running_") else tensor

        arguments = {name: map_leaves(functools.partial(convert, name), x) for name, x in self.arguments.items()}
        args, kwargs = self._bind(arguments)
        return _collect_outputs(self._find_written(arguments), self.operator(*args, **kwargs))

    def outputs(self, result: Any) -> list[torch.Tensor]:
        """Return the tensors that were modified in place, followed by the new tensors in `result`."""
        return _collect_outputs(self.written, result)

    def run_by_index(self, handler: Callable[[OperatorCall], Any]) -> Any:
        """Pass a foreach operator or a fused optimizer to the handler as one call for each index of its lists.

        These are the default on a GPU, and one call covers every parameter. Any other operator is passed as it is.
        """
        if (entries := self.split_by_index()) is None:
            return handler(self)
        results = [result for entry in entries for result in handler(entry) or []]
        return results if self.operator._schema.returns else None

    def split_by_index(self) -> list[OperatorCall] | None:
        """Return one call for each index of the operator's lists, or None if it does not work on lists."""
        takes_lists = self.name.startswith("_foreach_") or self.is_fused_optimizer
        if not takes_lists or len(self.operator._schema.returns) > 1:
            return None
        # `scalars` may be a tensor with one element for each index.
        lists = {name: x for name, x in self.arguments.items() if isinstance(x, list) or name == "scalars"}
        entries = []
        for index in range(max(map(len, lists.values()))):
            arguments = self.arguments | {name: x[index : index + 1] for name, x in lists.items()}
            entries.append(OperatorCall(self.operator, *self._bind(arguments)))
        return entries

    def involves(self, dtypes: Dtypes) -> bool:
        """Return whether the dtype of an input, or the dtype requested for the output, is in `dtypes`."""
        return any(x.dtype in dtypes for x in self.inputs) or self.kwargs.get("dtype") in dtypes

    @property
    def family(self) -> str:
        """The name without its in-place and foreach affixes: `add` for `_foreach_add_`."""
        return self.name.removeprefix("_foreach_").removesuffix("_")

    @property
    def is_aten(self) -> bool:
        """False for a collective or a custom kernel."""
        return bool(self.operator.namespace == "aten")

    @property
    def is_collective(self) -> bool:
        """Whether the operator communicates with other ranks. It may still write to its inputs after it returns."""
        return "c10d" in self.operator.namespace

    @property
    def is_view(self) -> bool:
        return _describe(self.operator).is_view

    @property
    def is_allocation(self) -> bool:
        """Whether the operator returns uninitialised memory."""
        return "empty" in self.name or "resize" in self.name

    @property
    def has_no_arithmetic(self) -> bool:
        return self.is_allocation or any(word in self.name for word in _NO_ARITHMETIC)

    @property
    def is_fused_optimizer(self) -> bool:
        """Only the optimizers among the fused operators take lists. RMSNorm is one of the others."""
        return self.name.startswith("_fused_") and isinstance(self.args[0], list)

    @property
    def is_captured(self) -> bool:
        """Whether the operator is being recorded in a CUDA graph. It then computes nothing that could be read."""
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    @property
    def is_read(self) -> bool:
        """Whether the operator reads a tensor's value into Python, as `.item()` does."""
        return self.name == _READ

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operator.tags

    @property
    def is_matmul(self) -> bool:
        """Whether the operator runs on tensor cores: a matmul, a convolution, an RNN or attention."""
        return find_operator(self.operator) is not None

    @property
    def is_cast_to_fp32(self) -> bool:
        return self.name == "_to_copy" and self.kwargs.get("dtype") == torch.float32

    @property
    def is_weight_cast(self) -> bool:
        return self.name == "_to_copy" and isinstance(self.inputs[0], torch.nn.Parameter)

    @property
    def is_discontinuous(self) -> bool:
        """Whether a tiny change of an input can make the output jump, as in a comparison or a cast to integers."""
        if self.family in _ROUNDING or self.family in _COMPARISONS or self.kwargs.get("rounding_mode"):
            return True
        if self.name not in ("copy_", "_to_copy"):
            return False
        dtype = self.args[0].dtype if self.name == "copy_" else self.kwargs.get("dtype")
        return dtype is not None and not (dtype.is_floating_point or dtype.is_complex)

    @property
    def smooth_inputs(self) -> list[torch.Tensor]:
        """The inputs, without those that only select a branch, as the activations do in ReLU's backward."""
        return self.inputs[:1] if self.name in _PIECEWISE_BACKWARDS else self.inputs

    def _bind(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Divide named arguments into positional and keyword ones, as they were in this call."""
        return tuple(arguments.values())[: len(self.args)], {name: arguments[name] for name in self.kwargs}

    def _find_written(self, arguments: dict[str, Any]) -> list[torch.Tensor]:
        return _list_tensors(arguments[name] for name in self._written_names if name in arguments)


def _list_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors among an operator's arguments or results."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += _list_tensors(value)
    return tensors


def _collect_outputs(written: list[torch.Tensor], result: Any) -> list[torch.Tensor]:
    return written + [x for x in _list_tensors([result]) if all(x is not y for y in written)]


class _OperatorFacts(NamedTuple):
    name: str
    argument_names: tuple[str, ...]
    written_names: tuple[str, ...]
    """The names of the arguments that the operator modifies."""
    is_view: bool
    is_composite: bool


@functools.cache
def _describe(operator: Any) -> _OperatorFacts:
    arguments = operator._schema.arguments
    return _OperatorFacts(
        name=operator.overloadpacket.__name__,
        argument_names=tuple(x.name for x in arguments),
        written_names=tuple(x.name for x in arguments if x.alias_info and x.alias_info.is_write),
        is_view=bool(operator.is_view) or torch.Tag.inplace_view in operator.tags,
        is_composite=_is_composite(operator),
    )


def _is_composite(operator: Any) -> bool:
    """Return whether the operator has no kernel of its own, and is only ever computed by calling other operators."""
    keys = torch._C.DispatchKey
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_implicit = operator.namespace == "aten" and has_kernel(keys.CompositeImplicitAutograd)
    return bool(is_implicit and not has_kernel(keys.CPU) and not has_kernel(keys.CUDA))


def _find_composite_key(operator: Any) -> Any:
    """Return the dispatch key at which to continue a composite operator, so that no interceptor of it is skipped."""
    keys = torch._C.DispatchKey
    is_intercepted = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), keys.BackendSelect)
    return keys.BackendSelect if is_intercepted else keys.CompositeImplicitAutograd
