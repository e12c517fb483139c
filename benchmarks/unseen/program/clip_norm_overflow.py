"""facebookresearch/fairscale#263: a sharded optimizer squares its shard's gradient norm in fp16 before summing over
shards; the square overflows, and clipping by an infinite norm zeroes every gradient."""

import torch
from networks import LanguageModel, MasterWeights, token_loss
from torch import Tensor
from training import sentences, show, start

VOCABULARY = 32
SHARDS = 2
MAX_NORM = 25.0


def clip(gradients: list[Tensor], fault: bool) -> None:
    dtype = gradients[0].dtype if fault else torch.float32  # fault
    norms = torch.stack([torch.linalg.vector_norm(gradient, dtype=dtype) for gradient in gradients])
    total = sum(shard.norm() ** 2 for shard in norms.chunk(SHARDS)) ** 0.5  # fault
    factor = (MAX_NORM / (total + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(factor)


def main() -> None:
    run = start()
    model = LanguageModel(VOCABULARY).to(run.dtype)
    masters = MasterWeights(model)
    optimizer = torch.optim.Adam(masters.tensors, lr=3e-3)
    for step, (tokens, targets) in enumerate(sentences(32, 32, VOCABULARY), 1):
        model.zero_grad()
        # A sum over tokens gives gradients large enough to need no loss scale.
        loss = token_loss(model(tokens), targets, reduction="sum")
        loss.backward()
        clip([weight.grad for weight in model.parameters()], run.fault)
        masters.step(optimizer)
        show(step, loss)


if __name__ == "__main__":
    main()
