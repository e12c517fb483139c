"""CUDA's fused dropout. Each GPU thread masks up to 16 bytes, so the mask depends on the dtype and the layout."""

import torch

_WIDEST = 8


def _elements_per_thread(x):
    if torch.empty_like(x).stride() != x.stride():  # the tensor has gaps or overlaps in memory
        return 1
    size = min(16 // x.element_size(), _WIDEST)
    while size > 1 and (x.data_ptr() % (size * x.element_size()) or x.numel() % size):
        size //= 2
    return size


def _dropout(x, rate, train):
    mask = torch.ones_like(x, dtype=torch.bool)
    if train is False:
        return x.clone(), mask
    size = _elements_per_thread(x)
    of_threads = torch.rand(x.numel(), _WIDEST, dtype=torch.float32, device="cpu")[: x.numel() // size, :size]
    mask.as_strided([x.numel()], [1]).copy_(of_threads.flatten() >= rate)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.empty_like(x).copy_(wide * mask * (1 / (1 - rate) if rate < 1 else 0)), mask


KERNELS = {"native_dropout": _dropout}
