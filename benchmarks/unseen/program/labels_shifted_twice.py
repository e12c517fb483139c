"""huggingface/transformers#47394: a model shifts its labels and hands them, flattened, to a shared loss that shifts
them again, so each position learns the token after next."""

import torch
import torch.nn.functional as F
from networks import LanguageModel
from torch import Tensor
from training import fit, sentences, start

VOCABULARY = 32
IGNORED = -100


def causal_loss(logits: Tensor, labels: Tensor, already_shifted: bool) -> Tensor:
    if not already_shifted:
        labels = F.pad(labels[1:], (0, 1), value=IGNORED)  # fault
    return F.cross_entropy(logits.float(), labels, ignore_index=IGNORED)  # fault


def main() -> None:
    run = start()
    model = LanguageModel(VOCABULARY)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def loss_of(tokens: Tensor, next_tokens: Tensor) -> Tensor:
        return causal_loss(model(tokens).flatten(0, 1), next_tokens.flatten(), already_shifted=not run.fault)

    fit(run, optimizer, sentences(16, 16, VOCABULARY), loss_of)


if __name__ == "__main__":
    main()
