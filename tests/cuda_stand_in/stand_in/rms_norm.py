"""CUDA's fused RMSNorm. On a CPU, torch composes it of other operators, so its backward operator never runs."""

import torch


def _forward(x, shape, weight, eps):
    mean_square = x.float().square().mean(list(range(-len(shape), 0)), keepdim=True)
    rstd = (mean_square + (eps or torch.finfo(torch.float32).eps)).rsqrt()
    return (x.float() * rstd * (1 if weight is None else weight.float())).to(x.dtype), rstd


def _backward(gradient, x, shape, rstd, weight, wanted):
    dims, normalised = list(range(-len(shape), 0)), x.float() * rstd
    weighted = gradient.float() * (1 if weight is None else weight.float())
    of_input = (weighted - normalised * (weighted * normalised).mean(dims, keepdim=True)) * rstd
    of_weight = (gradient.float() * normalised).sum_to_size(shape).to(weight.dtype) if wanted[1] else None
    return of_input.to(x.dtype), of_weight


KERNELS = {"_fused_rms_norm": _forward, "_fused_rms_norm_backward": _backward}
