"""Connects torch to the observer, through torch's global hooks and by wrapping the functions that have no hook.

Each function is patched once, here. A probe that depends on such a call uses a callback from `listener.py`.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import warnings
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from convcheck.core.frames import is_installed
from convcheck.observe import private, process
from convcheck.observe.integrations.deepspeed import DeepSpeed
from convcheck.observe.integrations.manual_updates import ManualUpdates
from convcheck.observe.listener import Listener
from convcheck.observe.observer import Observer
from convcheck.observe.recording.pending import CLIPPING_FUNCTIONS
from convcheck.observe.recording.trained import optimizer_tensors, unwrap_proxy
from convcheck.observe.tensors import as_list
from convcheck.observe.wrapping import Probing, around, entry_point, module_hook, pass_through, uncompiled
from convcheck.trace.events import COMPILE_OFF


def install(observer: Observer) -> None:
    manual, deepspeed = ManualUpdates(observer), DeepSpeed(observer)
    observer.add_listeners(manual, deepspeed)
    _hook_modules(observer)
    observer.targets.install()
    _patch_autograd(observer)
    _patch_optimizers(observer, manual, deepspeed)
    _patch_grad_scaler(observer, manual)
    _patch_clipping(observer, manual)
    _patch_checkpoint_files()
    _patch_compile(observer)
    _patch_cuda_graphs(observer)


def _hook_modules(observer: Observer) -> None:
    hooks = nn.modules.module
    hooks.register_module_forward_pre_hook(module_hook(lambda module, args: observer.before_forward(module)))
    hooks.register_module_forward_hook(module_hook(observer.after_forward), with_kwargs=True)
    warnings.filterwarnings("ignore", message=r"Using `torch.compile\(module\)` when there are global hooks")


def _patch_autograd(observer: Observer) -> None:
    @around("backward", torch.autograd)
    def backward(original: Any, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if observer.phase.in_backward or Probing.active:  # reentrant checkpointing nests backward passes
            return original(tensors, grad_tensors, *args, **kwargs)
        roots = as_list(tensors)
        given = [None] * len(roots) if grad_tensors is None else as_list(grad_tensors)
        with observer.backward(roots, given) as seeds:
            return original(tensors, grad_tensors if seeds is given else seeds, *args, **kwargs)

    for name in ("register_hook", "retain_grad"):

        @around(name, torch.Tensor)
        def hook(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not Probing.active:
                observer.notify(Listener.tensor_hooked, tensor)
            return original(tensor, *args, **kwargs)

    for kind in (Optimizer, nn.Module):

        @around("zero_grad", kind)
        def zero_grad(original: Any, owner: Optimizer | nn.Module, *args: Any, **kwargs: Any) -> Any:
            observer.before_zero_grad(owner)
            return original(owner, *args, **kwargs)


def _patch_optimizers(observer: Observer, manual: ManualUpdates, deepspeed: DeepSpeed) -> None:
    @around("__init__", Optimizer)
    def init(original: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not manual.try_adopt(optimizer):
            observer.after_optimizer_init(optimizer)

    @uncompiled
    @entry_point
    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if optimizer in manual.adopted:
            manual.before_write(optimizer_tensors(optimizer))
            return None
        if Probing.active or deepspeed.is_setting_up() or not observer.enter_optimizer_step(optimizer):
            return None
        observer.stop_if_capturing()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            observer.before_update(optimizer)
            return None

        @entry_point
        def observed_closure() -> Any:
            # The gradients are not final before the closure has run. Lightning runs its last backward in it.
            loss = pass_through(closure)
            observer.before_update(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": observed_closure}
        return (args[0], observed_closure, *args[2:]), kwargs

    @uncompiled
    @entry_point
    def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not (Probing.active or deepspeed.is_setting_up() or optimizer in manual.adopted):
            observer.leave_optimizer_step(optimizer)

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)


def _patch_grad_scaler(observer: Observer, manual: ManualUpdates) -> None:
    @around("scale", torch.amp.GradScaler)
    def scale(original: Any, scaler: Any, outputs: Any) -> Any:
        manual.program_moves_on()  # in a program with no module, nothing else has ended the previous step
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            observer.record_scaler(scaler)
            observer.pending.is_loss_scaled = True
        return scaled

    @around("unscale_", torch.amp.GradScaler)
    def unscale(original: Any, scaler: Any, optimizer: Optimizer) -> Any:
        observer.pending.is_unscaled = True
        return original(scaler, optimizer)

    @around("step", torch.amp.GradScaler)
    def step(original: Any, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        with observer.scaler_step(scaler, unwrap_proxy(optimizer)):
            return original(scaler, optimizer, *args, **kwargs)

    @around("update", torch.amp.GradScaler)
    def update(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        manual.program_moves_on()
        result = original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            observer.after_scaler_update(scaler)
        return result


def _patch_clipping(observer: Observer, manual: ManualUpdates) -> None:
    def patch(name: str, limit_name: str) -> None:
        signature = inspect.signature(getattr(nn.utils, name))

        @around(name, nn.utils, nn.utils.clip_grad)
        def clip(original: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = pass_through(signature.bind, *args, **kwargs).arguments
            for intervention in observer.interventions:
                arguments[limit_name] = intervention.adjust_clip_limit(arguments[limit_name])
            observer.pending.is_unscaled |= manual.has_changed_gradients()
            result = original(**arguments)
            observer.pending.add_clip(arguments, result)
            return result

    for name, limit_name in CLIPPING_FUNCTIONS.items():
        patch(name, limit_name)


def _patch_checkpoint_files() -> None:
    """Report checkpoint files to the file guard. torch opens them in C++, which bypasses Python's audit hooks."""

    @around("save", torch)
    def save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        process.announce_write(f)
        return original(obj, f, *args, **kwargs)

    @around("save", torch.jit.RecursiveScriptModule)
    def save_script(original: Any, module: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        process.announce_write(f)
        return original(module, f, *args, **kwargs)

    @around("load", torch)
    def load(original: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        process.announce_load(f)
        return original(f, *args, **kwargs)


def _patch_compile(observer: Observer) -> None:
    @around("compile", torch)
    def compile_(original: Any, model: Any = None, **options: Any) -> Any:
        if model is None:  # called as `@torch.compile(...)`, with options only
            return lambda decorated: torch.compile(decorated, **options)
        is_allowed = all(intervention.allows_compiling for intervention in observer.interventions)
        # A library may compile functions that never run, so only a model or the program's own function counts here.
        file = getattr(getattr(model, "__code__", None), "co_filename", "")
        if not is_installed(file) or isinstance(getattr(model, "__self__", None), nn.Module):
            observer.note({"compile_requested" if is_allowed else COMPILE_OFF: 1})
            observer.notify(Listener.compile_requested, functools.partial(original, **options))
        if options.get("backend", "inductor") == "inductor" and not private.find_missing("inductor"):
            # Dropout then draws the same masks as in eager mode, so a compiled case is comparable with its reference.
            importlib.import_module("torch._inductor.config").fallback_random = True  # type: ignore[attr-defined]
        if is_allowed:
            return original(model, **options)
        # A module still gets its wrapper, since programs and their checkpoints name the `_orig_mod` inside it.
        return torch.compiler.disable(model) if isinstance(model, nn.Module) else model


def _patch_cuda_graphs(observer: Observer) -> None:
    @around("capture_begin", torch.cuda.CUDAGraph)
    def capture_begin(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        observer.begin_capture(graph)
        return original(graph, *args, **kwargs)

    @around("capture_end", torch.cuda.CUDAGraph)
    def capture_end(original: Any, *args: Any, **kwargs: Any) -> Any:
        observer.end_capture()
        return original(*args, **kwargs)

    @around("replay", torch.cuda.CUDAGraph)
    def replay(original: Any, graph: Any, *args: Any, **kwargs: Any) -> Any:
        observer.before_replay(graph)
        return original(graph, *args, **kwargs)
