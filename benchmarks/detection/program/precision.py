"""A hand-written loss scaler and master weights, as programs had them before torch.amp."""

from __future__ import annotations

from argparse import Namespace

import torch
from reporting import log_scale
from torch import Tensor, nn
from torch.optim import Optimizer

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
OTHER_DEVICE = {"cpu": "cuda", "cuda": "cpu"}


class HandScaler:
    """Has GradScaler's methods, so that the loop has one path. A static scale never skips, as in apex."""

    def __init__(self, options: Namespace) -> None:
        self.value = 2.0**options.log2_scale
        self.dynamic = options.scaler == "hand"
        self.growth_interval = options.growth_interval
        self.first_group_only = options.fault == "group_not_unscaled"
        self.clean_steps = 0
        self.overflowed = False

    def get_scale(self) -> float:
        return self.value

    def scale(self, loss: Tensor) -> Tensor:
        return loss * self.value

    def unscale_(self, optimizer: Optimizer) -> None:
        groups = [[p.grad for p in group["params"] if p.grad is not None] for group in optimizer.param_groups]
        self.overflowed = self.dynamic and not all(grad.isfinite().all() for group in groups for grad in group)
        for group in groups[:1] if self.first_group_only else groups:
            for grad in group:
                grad.div_(self.value)

    def step(self, optimizer: Optimizer) -> None:
        log_scale(self.value, skipped=self.overflowed)
        if not self.overflowed:
            optimizer.step()

    def update(self) -> None:
        self.clean_steps = 0 if self.overflowed else self.clean_steps + 1
        if self.overflowed:
            self.value /= 2
        elif self.dynamic and self.clean_steps == self.growth_interval:
            self.value, self.clean_steps = self.value * 2, 0

    def state_dict(self) -> dict[str, float]:
        return {"value": self.value, "clean_steps": self.clean_steps}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.value, self.clean_steps = state["value"], int(state["clean_steps"])


def make_scaler(options: Namespace) -> HandScaler | torch.amp.GradScaler:
    enabled = options.precision == "fp16" and options.scaler != "none"
    if enabled and options.scaler != "torch":
        return HandScaler(options)
    return torch.amp.GradScaler(
        OTHER_DEVICE[options.device] if options.fault == "amp_for_cuda" else options.device,
        init_scale=2.0**options.log2_scale,
        growth_interval=options.growth_interval,
        enabled=enabled,
    )


def cast(model: nn.Module, dtype: torch.dtype, keep_batch_norm: bool) -> None:
    model.to(dtype)
    for module in model.modules():
        if keep_batch_norm and isinstance(module, nn.BatchNorm2d):
            module.float()


class MasterWeights:
    """fp32 copies of the half-precision parameters, swapped into the optimizer's groups. Outside O2 there are none."""

    def __init__(self, optimizer: Optimizer, enabled: bool) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []
        for group in optimizer.param_groups:
            for index, half in enumerate(group["params"]):
                if enabled and half.dtype != torch.float32:
                    group["params"][index] = master = half.detach().float().requires_grad_()
                    self.pairs.append((half, master))

    def take_gradients(self) -> None:
        for half, master in self.pairs:
            master.grad, half.grad = half.grad.float(), None

    @torch.no_grad()
    def copy_to_model(self) -> None:
        for half, master in self.pairs:
            half.copy_(master)

    @torch.no_grad()
    def copy_from_model(self) -> None:
        for half, master in self.pairs:
            master.copy_(half)

    def state_dict(self) -> list[Tensor]:
        return [master.detach() for _, master in self.pairs]

    @torch.no_grad()
    def load_state_dict(self, state: list[Tensor]) -> None:
        for (_, master), saved in zip(self.pairs, state, strict=True):
            master.copy_(saved)
