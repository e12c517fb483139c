"""NVIDIA-NeMo/Automodel#2511: a model with tied embeddings is built on the meta device, and giving it storage unties
them, so the head trains as a tensor of its own."""

import torch
from networks import LanguageModel, token_loss
from torch import nn
from training import fit, sentences, start

VOCABULARY = 32


def initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Embedding):
        nn.init.normal_(module.weight, std=0.02)
    elif isinstance(module, nn.Linear | nn.LayerNorm):
        module.reset_parameters()


def main() -> None:
    run = start()
    with torch.device("meta"):
        model = LanguageModel(VOCABULARY)
        model.head.weight = model.embedding.weight
    model.to_empty(device="cpu").apply(initialise)  # fault
    if not run.fault:
        model.head.weight = model.embedding.weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    fit(run, optimizer, sentences(16, 16, VOCABULARY), lambda tokens, targets: token_loss(model(tokens), targets))


if __name__ == "__main__":
    main()
