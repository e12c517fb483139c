"""allenai/OLMo-core#828: activation checkpointing does not keep the generator's state, so backward recomputes each
block with other dropout masks than those that gave the loss."""

import torch
from networks import LanguageModel, token_loss
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from training import fit, sentences, start

VOCABULARY = 32


class CheckpointedModel(LanguageModel):
    def __init__(self, keep_random_state: bool) -> None:
        super().__init__(VOCABULARY, depth=2, dropout=0.1)
        self.keep_random_state = keep_random_state

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=self.keep_random_state)  # fault
        return self.head(self.norm(x))


def main() -> None:
    run = start()
    model = CheckpointedModel(keep_random_state=not run.fault)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    fit(run, optimizer, sentences(16, 16, VOCABULARY), lambda tokens, targets: token_loss(model(tokens), targets))


if __name__ == "__main__":
    main()
