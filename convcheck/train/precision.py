"""Mixed precision on plain torch: apex's levels O0 to O3, and static or dynamic loss scaling.

The levels follow apex's last source that has `amp` (commit e13873de).

Every level and every scaler has the same interface, so that the training step has one path for all of them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

import convcheck
from convcheck.core.formats import PRECISIONS, main_format
from convcheck.suite.schema import Options

# TF32 is not a dtype: its tensors are fp32.
DTYPES = {name: getattr(torch, main_format(name).dtype, torch.float32) for name in PRECISIONS}


class Level:
    """O0: plain fp32. The other levels override only what differs."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def initialize(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        pass

    def forward(self, model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        output = model(inputs)
        logits: torch.Tensor = getattr(output, "logits", output)
        return logits.float()

    def before_backward(self) -> None:
        pass

    def gradients_to_optimizer(self) -> None:
        pass

    def weights_to_model(self) -> None:
        pass

    def masters(self) -> list[torch.Tensor]:
        return []


class Autocast(Level):
    """O1: fp32 weights, cast where they are used."""

    def forward(self, model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        with torch.autocast(inputs.device.type, self.dtype):
            return super().forward(model, inputs)


class Half(Level):
    """O3: everything in half precision."""

    def initialize(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        model.to(self.dtype)

    def forward(self, model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
        return super().forward(model, inputs.to(self.dtype) if inputs.is_floating_point() else inputs)


class MasterWeights(Half):
    """O2: a half-precision model with fp32 BatchNorm, and an optimizer that updates fp32 master weights."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._pending_optimizer: Optimizer | None = None
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def initialize(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

        for module in model.modules():
            if not (isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine):
                module._apply(cast, recurse=False)
        self._pending_optimizer = optimizer

    def before_backward(self) -> None:
        # As in apex, the master weights are created this late so that they copy the weights that DDP has broadcast.
        groups: list[dict[str, Any]] = self._pending_optimizer.param_groups if self._pending_optimizer else []
        for group in groups:
            for at, parameter in enumerate(group["params"]):
                if parameter.dtype == self.dtype and parameter.requires_grad:
                    group["params"][at] = parameter.detach().float().requires_grad_()
                    self._pairs.append((parameter, group["params"][at]))
        self._pending_optimizer = None

    def gradients_to_optimizer(self) -> None:
        for parameter, master in self._pairs:
            master.grad = None if parameter.grad is None else parameter.grad.float()

    def weights_to_model(self) -> None:
        for parameter, master in self._pairs:
            parameter.detach().copy_(master.detach())

    def masters(self) -> list[torch.Tensor]:
        self.before_backward()
        return [master.detach() for _, master in self._pairs]


LEVELS: dict[str, type[Level]] = {"O0": Level, "O1": Autocast, "O2": MasterWeights, "O3": Half}


class StaticScaler(torch.amp.GradScaler):
    """A fixed loss scale. Like apex's, it never skips a step.

    The base GradScaler is disabled, so this class reports its scale through `convcheck.log_scale`.
    """

    def __init__(self, device: str, factor: float) -> None:
        super().__init__(device, enabled=False)
        self._factor = factor

    def scale(self, outputs: Any) -> Any:
        return outputs * self._factor

    def unscale_(self, optimizer: Optimizer) -> None:
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if gradients:
            torch._foreach_mul_(gradients, 1 / self._factor)
        convcheck.log_scale(self._factor)


class DynamicScaler(torch.amp.GradScaler):
    """torch's GradScaler, except that it also unscales the fp16 gradients of a model without master weights."""

    def _unscale_grads_(self, optimizer: Optimizer, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, True)


def build_scaler(options: Options, device: str) -> torch.amp.GradScaler:
    scale = options.resolved_scale
    if scale == "dynamic":
        return DynamicScaler(device, init_scale=options.initial_scale, growth_interval=options.growth_interval)
    return torch.amp.GradScaler(device, enabled=False) if scale == 1 else StaticScaler(device, float(scale))
