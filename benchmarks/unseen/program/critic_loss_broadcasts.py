"""RLinf/RLinf#1568: a critic's values have shape [B] and its returns [B, 1], so their difference broadcasts, and each
value is trained towards every return in the batch."""

import torch
from networks import mlp
from torch import Tensor
from training import evaluate, fit, regression, split, start


def critic_loss(values: Tensor, returns: Tensor, fault: bool) -> Tensor:
    if fault:
        values = values.squeeze(-1)  # fault
    return 0.5 * (returns - values).square().mean()  # fault


def main() -> None:
    run = start()
    critic = mlp(16, 32, 1)
    optimizer = torch.optim.Adam(critic.parameters(), lr=5e-3)
    rollouts, held_out = split(regression(3584, 16, 1), 64)
    fit(run, optimizer, rollouts, lambda states, returns: critic_loss(critic(states), returns, run.fault))
    evaluate(run, held_out, lambda states, returns: critic_loss(critic(states), returns, fault=False))


if __name__ == "__main__":
    main()
