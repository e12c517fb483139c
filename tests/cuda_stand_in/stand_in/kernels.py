"""Registers the CPU's kernels under the CUDA dispatch key."""

import contextlib

import torch
from torch.utils._pytree import tree_leaves, tree_map

from stand_in.atomics import add_in_any_order
from stand_in.card import Host, card, drawing_from, index, on_device, on_host

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_CROSSING = {"copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_", "_foreach_copy_"}
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2"}
_SUMMED_IN_FP32 = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}
_LEFT_ALONE = {"set_", "set_data", "_unsafe_view", "is_set_to", "_pin_memory", "is_pinned", "record_stream", "item"}
_USUALLY_IN, _USUALLY_OUT = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
_has = torch._C._dispatch_has_kernel_for_dispatch_key


def register(library, own):
    """`own` maps the operators that only CUDA has to kernels that take host tensors."""
    for full in torch._C._dispatch_get_all_op_names():
        name, _, overload = full.removeprefix("aten::").partition(".")
        if not full.startswith("aten::") or name in _LEFT_ALONE:
            continue
        if _has(full, "CompositeImplicitAutograd") and name not in own:
            continue
        if _has(full, "CUDA") or _has(full, "CompositeExplicitAutograd"):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not op.is_view and (name.startswith("resize") or torch.Tag.inplace_view not in op.tags):
                library.impl(op, _kernel(op, None if overload else own.get(name)), "CUDA", allow_override=True)


def gradients(function, inputs, seeds):
    """Return the fp32 gradients of a function of host tensors. This re-enables autograd, which is off in a kernel."""
    with torch._C._ForceDispatchKeyGuard(_USUALLY_IN, _USUALLY_OUT), torch.enable_grad():
        leaves = [x.detach().float().requires_grad_() for x in inputs]
        pairs = [(y, seed.float()) for y, seed in zip(function(*leaves), seeds, strict=True) if seed is not None]
        found = torch.autograd.grad([y for y, _ in pairs], leaves, [x for _, x in pairs], materialize_grads=True)
    return [x.to(like.dtype) for x, like in zip(found, inputs, strict=True)]


def _device_of(op, name, args, kwargs, tensors):
    devices = {x.device for x in tensors if x.is_cuda or x.ndim}
    if len(devices) > 1 and name not in _CROSSING and not name.startswith("_foreach"):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} found {devices}")
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    device = kwargs.get("device") or (args[0] if name == "copy_" else next(x for x in tensors if x.is_cuda)).device
    device = torch.device("cuda", index(device)) if device.type == "cuda" else device
    if device.type == "cuda" and not card(device).has_kernels:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    blocking = name in ("copy_", "_to_copy") and not (kwargs.get("non_blocking") or args[2:] == (True,))
    if name in _WAITING or (blocking and (device.type == "cpu" or tensors[-1].is_cpu)):
        Host.wait(name)
    return device


def _kernel(op, own):
    name, draws = op.overloadpacket.__name__, torch.Tag.nondeterministic_seeded in op.tags

    def compute(args, kwargs, tensors):
        """Return the result, and the dtype to cast it to, or None."""
        if own:
            return own(*args, **kwargs), None
        dtype = None
        if name in _SUMMED_IN_FP32 and "out" not in kwargs and tensors[0].element_size() == 2:
            dtype = tensors[0].dtype
            args = [x.float() if getattr(x, "dtype", None) == dtype else x for x in args]
        if name in ("_softmax", "_log_softmax") and args[2]:  # only CUDA supports half_to_float
            args = (args[0].float(), args[1], False)
        if name.endswith("softmax_backward_data"):
            dtype, args = args[3], (*args[:3], args[0].dtype)
        # Skip BackendSelect, where convcheck intercepts operators, so that it records each call only once.
        return op.redispatch(_CPU, *args, **kwargs) if _has(op.name(), "BackendSelect") else op(*args, **kwargs), dtype

    def run(args, kwargs):
        leaves = tree_leaves((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        device = _device_of(op, name, args, kwargs, tensors)
        Host.launches += "empty" not in name
        hosts = {id(x): on_host(x) for x in leaves}
        with drawing_from(card(device).generator) if draws else contextlib.nullcontext():
            result, dtype = compute(*tree_map(lambda x: hosts[id(x)], (args, kwargs)), tensors)
        add_in_any_order(name, args, result)
        originals = {id(hosts[id(x)]): x for x in tensors}

        def back(y):
            if (x := originals.get(id(y))) is not None:
                if x.is_cuda and (x.shape, x.stride()) != (y.shape, y.stride()):  # it was resized
                    x.data = on_device(y, x.device)
                return x
            if not isinstance(y, torch.Tensor) or device.type != "cuda":
                return y
            return on_device(y.to(dtype or y.dtype), device)

        return tree_map(back, result)

    def kernel(*args, **kwargs):
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            return run(args, kwargs)

    return kernel
