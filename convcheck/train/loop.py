"""The training loop: its step, its evaluation and its checkpoints."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import distributed
from torch.nn import functional

import convcheck
from convcheck.suite.schema import Recipe, Training
from convcheck.train import data, draws, models
from convcheck.train.data import IGNORED, Batch
from convcheck.train.set_up import SetUp


class Trainer:
    def __init__(self, training: Training, device: torch.device) -> None:
        self.training, self.recipe, self.device = training, training.recipe, device
        self.rank, self.ranks = (distributed.get_rank() if distributed.is_initialized() else 0), training.options.ranks
        self.micro_batch = self.recipe.micro_batch or self.recipe.batch_size
        torch.manual_seed(self.recipe.seed)
        self.seed = torch.initial_seed()  # `seeds:` varies a run by shifting the seed that it gives to torch
        self.data = data.build(self.recipe)
        self.parts = SetUp(training, models.build(self.recipe, self.data.classes, self.seed), device)

    def train(self, scratch: Path) -> None:
        """Train to the last step. A case with `resume_at:` saves there and exits, and a new process resumes."""
        options, last = self.training.options, self.training.steps
        saved = scratch / f"rank{self.rank}.pt"
        done = options.resume_at or 0 if self.training.resume else 0
        if done:
            self.load_checkpoint(saved)
        # A planted fault: after the resume, the data starts again from its beginning.
        rewound = done if options.plant.forget == "data_position" else 0
        for step in range(done + 1, last + 1):
            self.step(step - rewound)
            if self.recipe.eval_every and (step % self.recipe.eval_every == 0 or step == last):
                self.evaluate()
            if step == options.resume_at:
                self.save_checkpoint(saved)
                return

    def step(self, step: int) -> None:
        parts, recipe = self.parts, self.recipe
        batches = self.micro_batches(step)

        # Give every target the same weight in the loss, however the padding is spread over micro-batches and ranks.
        total_targets = torch.stack([_count_targets(targets) for _, targets in batches.values()]).sum()
        if self.ranks > 1:
            distributed.all_reduce(total_targets)
        weight = recipe.loss_weight * self.ranks / total_targets  # DDP will divide by the number of ranks

        # Forward and backward, accumulating gradients over the micro-batches.
        for number, (inputs, targets) in batches.items():
            # With this seed, a micro-batch gets the same dropout masks on any rank and after a resume.
            seed = draws.seed_of(self.seed, step, number)
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.manual_seed(seed)
            with parts.accumulating(more_to_come=number != max(batches)):
                loss = _summed_loss(parts.level.forward(parts.model, inputs), targets, recipe) * weight
                parts.level.before_backward()
                parts.scaler.scale(loss).backward()

        # Unscale before clipping, so that the limit applies to the true gradients.
        parts.level.gradients_to_optimizer()
        parts.scaler.unscale_(parts.optimizer)
        if recipe.clip_norm:
            parameters = [tensor for group in parts.optimizer.param_groups for tensor in group["params"]]
            torch.nn.utils.clip_grad_norm_(parameters, recipe.clip_norm)

        # Update the weights. A dynamic scaler skips the update, and lowers its scale, if a gradient overflowed.
        scale = parts.scaler.get_scale()
        parts.scaler.step(parts.optimizer)
        parts.scaler.update()
        parts.level.weights_to_model()
        if parts.scheduler and parts.scaler.get_scale() >= scale:  # a skipped step leaves the schedule where it is
            parts.scheduler.step()
        parts.optimizer.zero_grad()
        parts.model.zero_grad()

    def micro_batches(self, step: int) -> dict[int, Batch]:
        """Return this rank's share of the step's micro-batches, by their number in the global batch."""
        size, start = self.micro_batch, (step - 1) * self.recipe.batch_size
        return {
            number: self.load_batch(
                self.data.train, data.indices_at(start + number * size, size, self.data.train.size, self.seed)
            )
            for number in range(self.rank, self.recipe.batch_size // size, self.ranks)
        }

    def load_batch(self, samples: data.Samples, indices: list[int]) -> Batch:
        inputs, targets = samples.batch(indices)
        if self.training.options.channels_last and inputs.ndim == 4:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        return inputs.to(self.device), targets.to(self.device)

    @torch.no_grad()
    def evaluate(self) -> None:
        held_out, parts = self.data.held_out, self.parts
        if not held_out or not held_out.size:
            return
        chosen = data.indices_at(0, min(self.recipe.eval_samples, held_out.size), held_out.size, seed=0)
        total, count = torch.zeros(2, device=self.device)
        parts.model.eval()
        size = max(self.micro_batch, 64)
        for start in range(0, len(chosen), size):
            inputs, targets = self.load_batch(held_out, chosen[start : start + size])
            total += _summed_loss(parts.level.forward(parts.model, inputs), targets, self.recipe)
            count += _count_targets(targets)
        parts.model.train()
        convcheck.log(held_out_loss=total / count)

    def save_checkpoint(self, path: Path) -> None:
        """Save everything that training depends on, so that another process can continue bit for bit."""
        parts = self.parts
        state = {
            "model": parts.bare.state_dict(),
            "master_weights": parts.level.masters(),
            "optimizer": parts.optimizer.state_dict(),
            "scheduler": parts.scheduler.state_dict() if parts.scheduler else None,
            "scaler": parts.scaler.state_dict(),
        }
        torch.save(state, path)

    def load_checkpoint(self, path: Path) -> None:
        """Restore the saved state, except for the part that a planted `forget:` fault leaves out."""
        parts, forget = self.parts, self.training.options.plant.forget
        state = torch.load(path, weights_only=True)
        parts.bare.load_state_dict(state["model"])
        # Create the master weights before loading the optimizer, which casts its state to its parameters' dtype.
        for master, saved in zip(parts.level.masters(), state["master_weights"], strict=True):
            if forget != "master_weights":
                master.copy_(saved)
        for name, part in (("optimizer", parts.optimizer), ("scheduler", parts.scheduler), ("scaler", parts.scaler)):
            if part is not None and name != forget:
                part.load_state_dict(state[name])


def _count_targets(targets: torch.Tensor) -> torch.Tensor:
    return (targets != IGNORED).sum()


def _summed_loss(outputs: torch.Tensor, targets: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    if recipe.loss == "mse":
        return functional.mse_loss(outputs, targets.float().view_as(outputs), reduction="sum")
    each = functional.cross_entropy(
        outputs.flatten(0, -2),
        targets.flatten(),
        ignore_index=IGNORED,
        label_smoothing=recipe.label_smoothing,
        reduction="none",
    )
    return each.sum()
