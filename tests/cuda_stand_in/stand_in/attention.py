"""CUDA's fused attention kernels, and the choice among them that torch makes on an H100.

Each kernel draws a different dropout mask, independent of the dtype, and advances the generator by a different amount.
"""

import math

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend

from stand_in.card import drawing_from
from stand_in.kernels import gradients

aten = torch.ops.aten


def _efficient_takes(query, enable_gqa):
    aligned = query.ndim == 4 and query.shape[-1] * query.element_size() % 16 == 0
    return torch.backends.cuda.mem_efficient_sdp_enabled() and aligned and query.element_size() < 8 and not enable_gqa


def can_use_efficient(params, debug=False):
    return _efficient_takes(params.query, params.enable_gqa)


def _choice(query, key, value, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    flags, half, fits = torch.backends.cuda, query.element_size() == 2, query.ndim == 4 and query.shape[-1] % 8 == 0
    strict = torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    usable = {
        SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled() and fits and half and not strict,
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled() and fits and half and mask is None,
        SDPBackend.EFFICIENT_ATTENTION: _efficient_takes(query, enable_gqa),
        SDPBackend.MATH: flags.math_sdp_enabled(),
    }
    if not any(usable.values()):
        raise RuntimeError("No available kernel. Aborting execution." + " cuDNN SDPA is not deterministic." * strict)
    return next(backend for backend, can in usable.items() if can).value


def register(library):
    """Replace torch's composite attention kernel, which would query the driver about the device."""
    overload = aten.scaled_dot_product_attention.default
    on_host = torch.library.get_kernel(overload, "CPU")

    def kernel(keys, *args, **kwargs):
        return _choose_and_run(*args, **kwargs) if args[0].is_cuda else on_host.call_boxed(keys, *args, **kwargs)

    library.impl(overload, kernel, "CompositeImplicitAutograd", with_keyset=True, allow_override=True)


def _choose_and_run(query, key, value, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    chosen = _choice(query, key, value, mask, dropout, causal, enable_gqa=enable_gqa)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -math.inf).to(query.dtype)
    if chosen == SDPBackend.FLASH_ATTENTION.value:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal, scale=scale)[0]
    if chosen == SDPBackend.MATH.value:
        plain = aten._scaled_dot_product_attention_math
        return plain(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]
    cudnn = chosen == SDPBackend.CUDNN_ATTENTION.value
    fused = aten._scaled_dot_product_cudnn_attention if cudnn else aten._scaled_dot_product_efficient_attention
    return fused(query, key, value, mask, True, dropout, causal, scale=scale)[0]


def _attend(query, key, value, mask, dropout, causal, scale, seed):
    with drawing_from(torch.Generator().manual_seed(int(seed))):
        mask = None if mask is None else mask.float()
        options = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
        return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, causal, **options)[0]


def _forward(draws, query, key, value, mask, dropout, causal, scale):
    seed = torch.randint(2**31, (draws,), device="cpu")[-1].clone() if dropout else torch.tensor(0, device="cpu")
    output = _attend(query.float(), key.float(), value.float(), mask, dropout, causal, scale, seed)
    return output.to(query.dtype), torch.zeros(query.shape[:-1], device="cpu"), seed


def _backward(gradient, inputs, mask, dropout, causal, scale, seed):
    return tuple(gradients(lambda *x: [_attend(*x, mask, dropout, causal, scale, seed)], inputs, [gradient]))


def _nine(query, key, output, logsumexp, seed):
    spare = [torch.zeros(0, device="cpu") for _ in range(4)]
    return output, logsumexp, *spare[:2], query.shape[2], key.shape[2], seed, *spare[2:]


def _flash(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    return _nine(query, key, *_forward(2, query, key, value, None, dropout, causal, scale))


def _cudnn(query, key, value, mask, train, dropout=0.0, causal=False, debug=False, *, scale=None):
    return _nine(query, key, *_forward(3, query, key, value, mask, dropout, causal, scale))


def _efficient(query, key, value, mask, train, dropout=0.0, causal=False, *, scale=None):
    output, logsumexp, seed = _forward(1, query, key, value, mask, dropout, causal, scale)
    return output, functional.pad(logsumexp, (0, -query.shape[2] % 32), value=math.inf), seed, seed.clone()


def _flash_backward(gradient, *args, scale=None):
    return _backward(gradient, args[:3], None, args[9], args[10], scale, args[11])


def _cudnn_backward(gradient, *args, scale=None):
    return _backward(gradient, args[:3], args[7], args[12], args[13], scale, args[5])


def _efficient_backward(gradient, *args, scale=None):
    return *_backward(gradient, args[:3], args[3], args[8], args[10:] == (True,), scale, args[6]), None


KERNELS = {
    "_fused_sdp_choice": _choice,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
