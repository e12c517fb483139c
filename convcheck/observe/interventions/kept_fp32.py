"""Runs chosen modules and source lines in fp32, forward and backward, in a program that trains in half precision.

    kept = KeptFp32(["head", "train.py:30-32"], emit)
    kept.install()
    loss = model(batch)
    kept.choose(["blocks.*.norm"])      # takes effect at the next forward pass

A `TorchFunctionMode` receives each call of a torch function, above autocast and autograd. A call inside a kept place
runs on fp32 copies of its arguments with autocast off (`numerics/widening.py`), so autograd records an fp32 backward.
The mode is off in backward, and is entered again for the Python code that runs there: the backward of a custom autograd
function, and the recomputation of a checkpoint.

It slows every call down, and does not reach compiled code or other threads. `forced_fp32.py` does, by patching the
casts of the whole process, but it cannot tell one place from another.
"""

from __future__ import annotations

import difflib
import functools
import importlib
import linecache
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from convcheck.core.findings import describe_line, some
from convcheck.core.frames import is_library_file
from convcheck.core.places import LinePlace, ModulePlace, parse_place
from convcheck.observe.interventions.base import Intervention
from convcheck.observe.listener import Update
from convcheck.observe.model import find_roots, module_names, named_modules
from convcheck.observe.numerics.gathered_weights import GatheredWeights
from convcheck.observe.numerics.widening import (
    Args,
    Function,
    Kwargs,
    Widener,
    call_with_one_dtype,
    needs_widening,
    store_in_fp32,
)
from convcheck.observe.source import find_running_call, is_observer_frame
from convcheck.observe.tensors import dtype_name, has_half_tensor, leaves
from convcheck.observe.wrapping import around, module_hook, pass_through, skip_frames_of, uncompiled
from convcheck.trace.events import KeptPlaces

_TORCH = torch.__path__[0] + os.sep
_FSDP = os.path.join(_TORCH, "distributed", "fsdp", "")
_PLACE = "convcheck_kept_place"
"""The attribute of a custom function's autograd node that names the kept place in which the function was called."""
_COMPILED = "it overlaps code that torch.compile or TorchScript has compiled. Switch compilation off for that part."


class KeptFp32(Intervention):
    def __init__(self, places: Sequence[str], emit: Callable[[KeptPlaces], object]) -> None:
        self._emit, self._reported = emit, KeptPlaces()
        self._gathered = GatheredWeights()
        self._mode, self._widener = _Mode(self._call), Widener(self._gathered.find_unrounded)
        # Modules are looked up by identity, because some overload `==`, as TensorDict's parameters do.
        self._names: MutableMapping[nn.Module, str] = WeakIdKeyDictionary()
        self._unrounded_buffers: MutableMapping[nn.Module, dict[str, torch.Tensor]] = WeakIdKeyDictionary()
        self._running: list[tuple[nn.Module | None, str]] = []
        """The kept modules that are running, outermost first, with their places."""
        self._lines_run: defaultdict[str, set[int]] = defaultdict(set)
        """The lines that have called torch, in the files that places name."""
        self._mixed_calls: dict[str, None] = {}
        self._has_searched = False
        self.choose(places, store_weights=True)

    def choose(self, places: Sequence[str], store_weights: bool = False) -> None:
        """Keep these places from now on. Call this between a backward pass and the next forward pass.

        Half-precision weights are cast at each use, which leaves nothing to undo. With `store_weights`, those of the
        modules that are built or cast from now on are stored in fp32 for good.
        """
        parsed = list(map(parse_place, places))
        self._module_places = [x for x in parsed if isinstance(x, ModulePlace)]
        self._stored_places = self._module_places if store_weights else []
        self._line_places = [x for x in parsed if isinstance(x, LinePlace)]
        self._places_in = functools.cache(lambda file: [x for x in self._line_places if x.is_in(file)])
        self._kept: MutableMapping[nn.Module, list[str]] = WeakIdKeyDictionary()
        self._reached: set[str] = set()
        self._obstacles: dict[str, str] = {}
        self._is_validated = False
        self._widener.forget()
        self._match(list(self._names))

    def install(self) -> None:
        nn.modules.module.register_module_forward_pre_hook(module_hook(self._enter_module))
        nn.modules.module.register_module_forward_hook(module_hook(self._leave_module), always_call=True)
        self._patch_set_up()
        self._patch_custom_functions()
        self._patch_checkpointing()
        self._mode.__enter__()

    # Modules and their weights

    def optimizer_built(self) -> None:
        self._find_modules()

    def _patch_set_up(self) -> None:
        @around("__init__", nn.parallel.DistributedDataParallel)
        def wrap(original: Any, *args: Any, **kwargs: Any) -> None:
            self._find_modules()  # DDP groups the weights by dtype, once
            original(*args, **kwargs)

        @around("_apply", nn.Module)
        def convert(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            buffers, was_half = dict(module._buffers), has_half_tensor([module._parameters, module._buffers])
            result = original(module, *args, **kwargs)
            if self._stored_places and not was_half and has_half_tensor([module._parameters, module._buffers]):
                # `model.half()` rounds constants such as rotary frequencies, often before the modules have their names.
                self._unrounded_buffers[module] = {
                    name: x
                    for name, x in buffers.items()
                    if x is not None and x.dtype == torch.float32 and not x.is_meta
                }
                self._names.pop(module, None)  # so that it is looked at again
            return result

    def _find_modules(self) -> None:
        names = module_names()
        found = {x: names[id(x)] for root in find_roots() for _, x in named_modules(root) if id(x) in names}
        # A module that runs while its model is being built gets its final name only later.
        new = [x for x, name in found.items() if self._names.get(x) != name]
        self._names.update(found)
        self._kept.clear()
        self._match(list(self._names))
        stored = [x for x in new if any(self._is_in(place, x) for place in self._stored_places)]
        for module in (x for outer in stored for x in outer.modules()):
            for name, unrounded in self._unrounded_buffers.pop(module, {}).items():
                buffer = getattr(module, name, None)
                if buffer is not None and torch.equal(unrounded.to(buffer), buffer):  # nothing was loaded into it
                    setattr(module, name, unrounded.to(buffer.device))
            store_in_fp32(module)

    def _match(self, modules: list[nn.Module]) -> None:
        for place in self._module_places:
            # The submodules are marked too, because a container such as ModuleList is never called itself.
            for module in {x for outer in modules if self._is_in(place, outer) for x in outer.modules()}:
                self._kept.setdefault(module, []).append(place.text)

    def _is_in(self, place: ModulePlace, module: nn.Module) -> bool:
        """A finding may name a weight or a buffer. As a place, that stands for its module."""
        name = self._names[module]
        return place.contains(name) or any(place.text == f"{name}.{x}" for x in (*module._parameters, *module._buffers))

    def _enter_module(self, module: nn.Module, args: Args) -> Args | None:
        if module not in self._names:
            # Searching the heap is slow, and a program may build a loss module in every step.
            if not self._has_searched or next(module.parameters(), None) is not None:
                self._find_modules()
            self._has_searched = True
            if module not in self._names:
                self._names[module] = type(module).__name__
                self._match([module])
        self._gathered.gather_for(module, self._kept)
        if not (places := self._kept.get(module)):
            return None
        self._reached.update(places)
        self._running.append((module, places[0]))
        # A module may choose a constant or a branch by the dtype of its input.
        return tuple(self._widener.widen(x) if torch.is_tensor(x) else x for x in args)

    def _leave_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._running and self._running[-1][0] is module:
            place, given = self._running.pop()[1], leaves(args)
            computed = [x for x in leaves(output) if getattr(x, "grad_fn", None) and all(x is not y for y in given)]
            if has_half_tensor(computed):
                self._obstacles.setdefault(place, _describe_kernel(f"a kernel in {self._names[module]}"))

    # Calls

    def _call(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        frame = sys._getframe(1)
        while frame.f_code is not _Mode.__torch_function__.__code__ and frame.f_back:
            frame = frame.f_back
        caller = _find_caller(frame.f_back)
        if caller and is_observer_frame(caller):  # without `pass_through`, so that it stays the observer's own call
            return function(*args, **kwargs)
        if caller and caller.f_code.co_filename.startswith(_FSDP):  # it gathers weights into half-precision buffers
            return pass_through(function, *args, **kwargs)
        if (place := self._find_place(frame)) is None:
            self._widener.forget()
            return call_with_one_dtype(function, args, kwargs, self._note_cast)
        if not needs_widening(function, args, kwargs):
            return pass_through(function, *args, **kwargs)
        return self._call_in_fp32(place, getattr(function, "__name__", "a kernel"), function, args, kwargs)

    def _note_cast(self, name: str, dtype: torch.dtype) -> None:
        call = find_running_call()
        self._mixed_calls[f"Cast the inputs of `{name}` to {dtype}, at {call and describe_line(call)}."] = None

    def _call_in_fp32(self, place: str, name: str, function: Function, args: Args, kwargs: Kwargs) -> Any:
        try:
            result = self._widener.call(function, args, kwargs)
        except (RuntimeError, AssertionError, TypeError, ValueError) as error:
            error.args = (f"{error} (convcheck ran `{name}` in fp32, to keep `{place}` in fp32)",)
            raise
        if has_half_tensor(result):
            self._obstacles.setdefault(place, _describe_kernel(f"`{name}`"))
        return result

    def _find_place(self, frame: FrameType | None) -> str | None:
        """Return the kept place that the frame is in, if any. A line includes the functions that it calls."""
        places = [place for _, place in self._running[:1]]
        is_compiled = False
        while frame and (places or self._line_places) and frame.f_code is not KeptFp32._call_in_backward.__code__:
            file = frame.f_code.co_filename
            is_compiled |= frame.f_code.co_name == "compile_wrapper" and file.startswith(_TORCH)
            if in_file := self._places_in(file):
                self._lines_run[file].add(frame.f_lineno)
                places += [x.text for x in in_file if frame.f_lineno in x.lines]
            frame = frame.f_back
        self._reached.update(places)
        if is_compiled:  # a compiled graph has its dtypes fixed
            self._obstacles |= dict.fromkeys(places, _COMPILED)
        return places[0] if places and not is_compiled else None

    # Python code that runs in backward

    def _call_in_backward(self, place: str | None, function: Function, /, *args: Any) -> Any:
        """Call a function as if from the place where its forward pass ran, whatever called backward."""
        outer, self._running = self._running, [(None, place)] if place else []
        try:
            with self._mode:
                return pass_through(function, *args)
        finally:
            self._running = outer
            self._widener.forget()

    def _patch_checkpointing(self) -> None:
        @around("__init__", importlib.import_module("torch.utils.checkpoint")._CheckpointFrame)
        def begin(original: Any, frame: Any, recompute: Function, *args: Any, **kwargs: Any) -> None:
            place = self._find_place(sys._getframe())
            original(frame, functools.partial(self._call_in_backward, place, recompute), *args, **kwargs)

    def _patch_custom_functions(self) -> None:
        """Reentrant checkpointing, in torch and in other libraries, is a custom function too."""
        original_apply = vars(torch.autograd.Function)["apply"]

        @uncompiled
        def apply(kind: type, *args: Any, **kwargs: Any) -> Any:
            function = original_apply.__get__(None, kind)
            if (place := self._find_place(sys._getframe())) is None:
                return pass_through(function, *args, **kwargs)
            if kind.__module__.startswith("torch."):
                result = pass_through(function, *args, **kwargs)
            else:  # it may hand its inputs to a kernel that the mode does not see
                result = self._call_in_fp32(place, kind.__name__, function, args, kwargs)
            for node in (getattr(x, "grad_fn", None) for x in leaves(result)):
                if isinstance(node, torch.autograd.function.BackwardCFunction):
                    setattr(node, _PLACE, place)
            return result

        torch.autograd.Function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]

        @around("apply", torch.autograd.function.BackwardCFunction)
        def backward(original: Any, node: Any, *gradients: Any) -> Any:
            if node.name().startswith("CompiledFunction"):
                return original(node, *gradients)
            return self._call_in_backward(getattr(node, _PLACE, None), original, node, *gradients)

    # What the judge is told

    def prepare_update(self, update: Update) -> None:
        self._report()

    def scaler_step_ends(self, optimizer: Any) -> None:
        self._report()

    def run_ends(self) -> None:
        # A program may stop before its first update for the very reason that a misspelt place was meant to remove.
        for problem in self.describe_problems().values() if self._names and not self._is_validated else ():
            print(f"convcheck: {problem}", file=sys.stderr)

    def _report(self) -> None:
        state = KeptPlaces(
            replaced=sorted(map(dtype_name, self._widener.replaced)),
            not_kept=self.describe_problems(),
            not_reached=self.describe_unreached(),
            mixed_calls=list(self._mixed_calls),
        )
        if state != self._reported:
            self._reported = state
            self._emit(state)

    def describe_problems(self) -> dict[str, str]:
        """Return a message for each place that matches nothing, or that cannot be kept."""
        if not self._is_validated:
            self._is_validated = True
            self._find_modules()
            self._obstacles |= self._find_obstacles()
        return {place: f"`{place}` cannot be kept in fp32: {why}" for place, why in self._obstacles.items()}

    def _find_obstacles(self) -> Iterator[tuple[str, str]]:
        matched = {place for places in self._kept.values() for place in places}
        for pattern in (x.text for x in self._module_places if x.text not in matched):
            of_class = sorted(f"`{name}`" for x, name in self._names.items() if type(x).__name__ == pattern)
            hint = _suggest(pattern, sorted(set(self._names.values())))
            yield pattern, f"no module has that name. {f'It is the class of {some(of_class)}.' if of_class else hint}"
        for compiled in filter(_is_compiled, (x for root in find_roots() for x in root.modules())):
            yield from ((place, _COMPILED) for x in compiled.modules() for place in self._kept.get(x, ()))
        files = {x for module in list(sys.modules.values()) if isinstance(x := _find_file(module), str)}
        for place in (x for x in self._line_places if x.text not in self._reached):
            lengths = [len(linecache.getlines(x)) for x in files | self._lines_run.keys() if place.is_in(x)]
            if 0 < max(lengths, default=0) < place.lines[0]:
                yield place.text, f"the file has only {max(lengths)} lines."
            elif not lengths:
                own = sorted({os.path.basename(x) for x in files if not is_library_file(x)})
                yield place.text, f"the program has loaded no such file. {_suggest(place.file, own)}"

    def describe_unreached(self) -> dict[str, str]:
        """Return a message for each place that has not run so far."""
        messages = {x.text: f"`{x.text}` was never called." for x in self._module_places if x.text not in self._reached}
        for place in (x for x in self._line_places if x.text not in self._reached):
            lines = {line for file, run in self._lines_run.items() if place.is_in(file) for line in run}
            near = sorted(sorted(lines, key=functools.partial(_distance, place))[:3])
            messages[place.text] = (
                f"`{place.text}` called no torch function that convcheck can reach. It cannot reach the inside of "
                "compiled code or of a custom kernel."
                + (f" The nearest lines that it can keep are {some(near)}." if near else "")
            )
        return messages


class _Mode(TorchFunctionMode):
    def __init__(self, call: Callable[[Function, Args, Kwargs], Any]) -> None:
        self._call = uncompiled(call)
        skip_frames_of(_Mode.__torch_function__)

    def __torch_function__(self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **kwargs or {})
        return self._call(func, args, kwargs or {})


def _find_caller(frame: FrameType | None) -> FrameType | None:
    """Return the innermost frame that is outside torch, or in FSDP. Return None inside one of torch's own layers."""
    while frame and frame.f_code.co_filename.startswith(_TORCH):
        if frame.f_code.co_name in ("forward", "_cast_fp_tensor"):  # the second is FSDP2's cast of a module's inputs
            return None
        if frame.f_code.co_filename.startswith(_FSDP):
            break
        frame = frame.f_back
    return frame


def _is_compiled(module: nn.Module) -> bool:
    is_wrapper = isinstance(module, torch.jit.ScriptModule) or type(module).__name__ == "OptimizedModule"
    return is_wrapper or getattr(module, "_compiled_call_impl", None) is not None


def _find_file(module: object) -> object:
    """Read `__file__` without `getattr`, which would make a lazy module import its contents."""
    return vars(module).get("__file__") if isinstance(module, type(sys)) else None


def _distance(place: LinePlace, line: int) -> int:
    return min(abs(line - place.lines[0]), abs(line - place.lines[-1]))


def _describe_kernel(name: str) -> str:
    return f"{name} returns half precision even for fp32 inputs, and convcheck cannot reach inside a custom kernel."


def _suggest(given: str, known: list[str]) -> str:
    near = [x for x in known if x.endswith(f".{given}") or given.endswith(f".{x}")]
    near = near or difflib.get_close_matches(given, known)
    names = [f"`{x}`" for x in near or known]
    return f"Did you mean {some(names, 3)}?" if near else f"It has {some(names) or 'none'}."
