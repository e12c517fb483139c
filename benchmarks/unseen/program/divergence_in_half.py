"""vllm-project/speculators#788: a distillation loss takes both softmaxes in bf16, so its gradient, a difference of
two nearly equal distributions, drowns in rounding as the draft nears its target."""

import copy

import torch
import torch.nn.functional as F
from networks import mlp
from torch import Tensor
from training import STEPS, show, start, update


def divergence(draft: Tensor, target: Tensor, fault: bool) -> Tensor:
    if not fault:
        draft, target = draft.float(), target.float()
    return F.kl_div(draft.log_softmax(-1), target.softmax(-1), reduction="none").sum(-1).mean()  # fault


def main() -> None:
    run = start()
    target = mlp(32, 32, 2048).requires_grad_(False)
    target[2].weight.mul_(6)
    draft = copy.deepcopy(target)
    draft[0].weight.add_(0.02 * torch.randn(32, 32))
    draft.requires_grad_(True)
    optimizer = torch.optim.AdamW(draft.parameters(), lr=1e-3)
    scaler = run.new_scaler()
    for step in range(1, STEPS + 1):
        hidden = torch.randn(64, 32)
        with run.autocast():
            draft_logits, target_logits = draft(hidden), target(hidden)
        loss = divergence(draft_logits, target_logits, run.fault)
        update(loss, optimizer, scaler)
        show(step, loss)


if __name__ == "__main__":
    main()
