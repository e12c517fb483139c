"""Connects torch to the sampler. These are the only changes to torch that last for the whole job.

Unlike `observe/patches.py`, nothing here changes an argument or a setting, or what torch.compile traces.
"""

from __future__ import annotations

import atexit
import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from convcheck.observe import private
from convcheck.observe.listener import Listener
from convcheck.observe.model import MODULES
from convcheck.observe.recording.pending import CLIPPING_FUNCTIONS
from convcheck.observe.recording.trained import unwrap_proxy
from convcheck.observe.shards import Unreadable
from convcheck.observe.skipped_losses import TESTS
from convcheck.observe.tensors import leaves
from convcheck.observe.watching.losses import is_loss
from convcheck.observe.watching.sample import ProbeFailed, Sample
from convcheck.observe.watching.sampler import LOSSES, Sampler
from convcheck.observe.wrapping import Probing, skip_frames_of, uncompiled
from convcheck.sandbox.importing import after_import
from convcheck.trace.samples import EVERY_VARIABLE, FOLDER_VARIABLE

Function = Callable[..., Any]


def install() -> str | None:
    """Start watching this process, which has just imported torch. If that is not possible, return the reason."""
    if torch.__version__ < "2.11":
        return f"convcheck needs torch 2.11 or later, and {sys.executable} has torch {torch.__version__}"
    if reason := private.explain_missing("observer") or private.explain_missing("watch"):
        return reason
    sampler = Sampler(Path(os.environ[FOLDER_VARIABLE]), int(os.environ.get(EVERY_VARIABLE) or 0) or None)
    MODULES.is_kept = True
    sampler.skips.listen(sampler.value_tested)
    _patch_autograd(sampler)
    _patch_optimizers(sampler)
    _patch_grad_scaler(sampler)
    _patch_clipping(sampler)
    after_import("torch._dynamo", lambda dynamo: _patch_dynamo(sampler, dynamo))
    os.register_at_fork(after_in_child=sampler.after_fork)
    atexit.register(sampler.at_exit)
    return None


def _wrap(original: Function, wrapper: Function) -> Function:
    """torch.compile traces only the original. If it runs the wrapper, it can still compile what the wrapper calls."""

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or Probing.active:
            return original(*args, **kwargs)
        return wrapper(original, *args, **kwargs)

    for function in (wrapped, wrapper):
        skip_frames_of(function, with_callees=False)
    return wrapped


def _around(name: str, *owners: Any) -> Callable[[Function], None]:
    def replace(wrapper: Function) -> None:
        wrapped = _wrap(getattr(owners[0], name), wrapper)
        for owner in owners:
            setattr(owner, name, wrapped)

    return replace


def _patch_autograd(sampler: Sampler) -> None:
    running: list[object] = []

    @_around("backward", torch.autograd)
    def backward(original: Function, /, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if running:  # reentrant checkpointing nests backward passes
            return original(tensors, grad_tensors, *args, **kwargs)
        sampler.before_backward(tensors, grad_tensors)
        running.append(tensors)
        try:
            return original(tensors, grad_tensors, *args, **kwargs)
        finally:
            running.clear()
            sampler.after_backward()

    for name in ("register_hook", "retain_grad"):

        @_around(name, torch.Tensor)
        def hook(original: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
            if sampler.sample:
                sampler.tell_sample(Sample.notify, Listener.tensor_hooked, tensor)
            return original(tensor, *args, **kwargs)


def _patch_optimizers(sampler: Sampler) -> None:
    @_around("__init__", Optimizer)
    def init(original: Function, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        warnings.filterwarnings("ignore", message=r"Using `torch.compile\(module\)` when there are global hooks")
        sampler.optimizer_built()

    @uncompiled
    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not sampler.enter_update(optimizer):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return sampler.before_update(optimizer)
        watched = _WatchedClosure(closure, sampler, optimizer)
        return (args, kwargs | {"closure": watched}) if "closure" in kwargs else ((args[0], watched, *args[2:]), kwargs)

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(uncompiled(lambda optimizer, args, kwargs: sampler.leave_update(optimizer)))


class _WatchedClosure:
    """The gradients are not final before an optimizer's closure has run. Lightning runs its last backward in it."""

    def __init__(self, closure: Function, sampler: Sampler, optimizer: Optimizer) -> None:
        self._closure, self._sampler, self._optimizer = closure, sampler, optimizer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            loss = self._closure(*args, **kwargs)
        except Exception:
            self._sampler.abandon_update()
            raise
        self._sampler.before_update(self._optimizer)
        return loss

    def __getattr__(self, name: str) -> Any:
        return getattr(self._closure, name)


def _patch_grad_scaler(sampler: Sampler) -> None:
    def record_scale(sample: Sample, scaler: Any) -> None:
        sample.record_scaler(scaler)
        sample.pending.is_loss_scaled = True

    def record_unscale(sample: Sample) -> None:
        sample.pending.is_unscaled = True

    @_around("scale", torch.amp.GradScaler)
    def scale(original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        if sampler.sample and scaler.is_enabled():
            sampler.tell_sample(record_scale, scaler)
        return scaled

    @_around("unscale_", torch.amp.GradScaler)
    def unscale(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if sampler.sample:
            sampler.tell_sample(record_unscale)
        return original(*args, **kwargs)

    @_around("step", torch.amp.GradScaler)
    def step(original: Function, scaler: Any, /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        sampler.before_scaler_step(scaler, unwrap_proxy(optimizer))
        result = original(scaler, optimizer, *args, **kwargs)
        sampler.after_scaler_step(unwrap_proxy(optimizer))
        return result


def _patch_clipping(sampler: Sampler) -> None:
    for name in CLIPPING_FUNCTIONS:

        @_around(name, nn.utils, nn.utils.clip_grad)
        def clip(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if sampler.sample:
                sampler.tell_sample(_record_clip, original, args, kwargs, result)
            return result


def _record_clip(sample: Sample, function: Function, args: Any, kwargs: Any, result: Any) -> None:
    sample.pending.add_clip(inspect.signature(function).bind(*args, **kwargs).arguments, result)


def _patch_dynamo(sampler: Sampler, dynamo: Any) -> None:
    """Report each call of a compiled function, and of each graph inside it."""
    if reason := private.explain_missing("watch compiled code"):
        sampler.handle_error(ProbeFailed(LOSSES, Unreadable(reason)))
        return
    context, output_graph = dynamo.eval_frame._TorchDynamoContext, dynamo.output_graph.OutputGraph
    decorate, compile_graph = context.__call__, output_graph.call_user_compiler

    def call_compiled(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        sampler.enter_compiled(original)
        try:
            return original(*args, **kwargs)
        finally:
            sampler.leave_compiled()

    def decorate_and_wrap(self: Any, function: Any) -> Any:
        if not inspect.isfunction(compiled := decorate(self, function)):
            return compiled  # a module or a class, whose own function has come through here too
        wrapped = _wrap(compiled, call_compiled)
        vars(wrapped)["_torchdynamo_wrapper_id"] = id(wrapped)  # so that compiling it again unwraps it, as before
        return wrapped

    def compile_and_wrap(self: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = compile_graph(self, graph, *args, **kwargs)
        # A compiled test calls no operator. The graph breaks where the job branches on it, and returns the loss.
        has_test = any(getattr(x.target, "__name__", x.target) in TESTS for x in graph.graph.nodes)

        def call_graph(*inputs: Any) -> Any:
            pair = sampler.run_side_pass(graph, inputs) if sampler.sample else None
            outputs = compiled(*inputs)
            if pair:
                sampler.tell_sample(pair, outputs)
            if has_test and sampler.skips.is_open:
                for loss in filter(is_loss, leaves(outputs)):
                    sampler.value_tested(loss)
            return outputs

        return compiled if self.export else call_graph

    context.__call__, output_graph.call_user_compiler = decorate_and_wrap, compile_and_wrap
