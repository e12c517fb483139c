"""apex's levels O0 to O3, on plain torch. The base class is fp32; each level overrides only what differs."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from convcheck.core.formats import FORMATS, PRECISIONS

# TF32 is no dtype: its tensors are fp32.
DTYPES = {name: getattr(torch, FORMATS[FORMATS[name].within or name].dtype, torch.float32) for name in PRECISIONS}


class Level:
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
    """O2: a half-precision model with fp32 BatchNorm, and an optimizer that steps fp32 masters."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self._waiting: Optimizer | None = None
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def initialize(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

        for module in model.modules():
            if not (isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine):
                module._apply(cast, recurse=False)
        self._waiting = optimizer

    def before_backward(self) -> None:
        # As in apex, the masters are made this late so that they copy the weights that DDP has broadcast.
        groups: list[dict[str, Any]] = self._waiting.param_groups if self._waiting else []
        for group in groups:
            for at, parameter in enumerate(group["params"]):
                if parameter.dtype == self.dtype and parameter.requires_grad:
                    group["params"][at] = parameter.detach().float().requires_grad_()
                    self._pairs.append((parameter, group["params"][at]))
        self._waiting = None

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
