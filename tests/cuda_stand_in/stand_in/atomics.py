"""The operators whose CUDA kernels add with atomics, and that have no deterministic alternative."""

import random

import torch
from torch._prims_common import alert_not_deterministic

# Each value is the name that the kernel passes to `alertNotDeterministic`, in aten/src/ATen/native/cuda.
_KERNELS = {
    "_adaptive_avg_pool2d_backward": "adaptive_avg_pool2d_backward_cuda",
    "_adaptive_avg_pool3d_backward": "adaptive_avg_pool3d_backward_cuda",
    "adaptive_max_pool2d_backward": "adaptive_max_pool2d_backward_cuda",
    "avg_pool3d_backward": "avg_pool3d_backward_cuda",
    "_ctc_loss_backward": "ctc_loss_backward_gpu",
    "fractional_max_pool2d_backward": "fractional_max_pool2d_backward_cuda",
    "fractional_max_pool3d_backward": "fractional_max_pool3d_backward_cuda",
    "grid_sampler_2d_backward": "grid_sampler_2d_backward_cuda",
    "grid_sampler_3d_backward": "grid_sampler_3d_backward_cuda",
    "nll_loss2d_forward": "nll_loss2d_forward_out_cuda_template",
    "reflection_pad1d_backward": "reflection_pad1d_backward_out_cuda",
    "reflection_pad3d_backward": "reflection_pad3d_backward_out_cuda",
    "upsample_bicubic2d_backward": "upsample_bicubic2d_backward_out_cuda",
    "upsample_linear1d_backward": "upsample_linear1d_backward_out_cuda",
}
_NO_REDUCTION = 0


def add_in_any_order(name, args, result):
    """Raise or warn as deterministic mode does, and change the result's last bits as another order of adding would."""
    if name not in _KERNELS or (name == "nll_loss2d_forward" and args[3] == _NO_REDUCTION):
        return
    alert_not_deterministic(_KERNELS[name])
    sums = result[0] if isinstance(result, tuple) else result
    order = torch.Generator().manual_seed(random.SystemRandom().getrandbits(32))
    last_bits = torch.randint(-1, 2, sums.shape, generator=order, device="cpu")
    sums.mul_(1 + torch.finfo(sums.dtype).eps * last_bits)
