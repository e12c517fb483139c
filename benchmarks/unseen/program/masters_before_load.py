"""databricks/megablocks#80: pretrained weights are loaded after the fp32 masters were copied, and only fp16 refreshes
the masters, so in bf16 the first step writes the random initialisation back over the model."""

import numpy as np
import torch
import torch.nn.functional as F
from networks import MasterWeights, mlp
from torch import Tensor
from training import Batch, batches, digits, show, start


def pretrained(data: Batch) -> dict[str, Tensor]:
    """Stands in for a checkpoint: random features under a head that is fitted by ridge regression."""
    images, labels = (tensor.numpy()[:300] for tensor in data)
    first = np.random.default_rng(0).normal(0, 0.2, (64, 64))
    features = np.maximum(images @ first.T, 0)
    head = np.linalg.solve(features.T @ features + 10 * np.eye(64), features.T @ (4 * np.eye(10)[labels])).T
    arrays = {"0.weight": first, "0.bias": np.zeros(64), "2.weight": head, "2.bias": np.zeros(10)}
    return {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}


def main() -> None:
    run = start()
    data = digits()
    model = mlp().to(run.dtype)
    masters = MasterWeights(model)
    optimizer = torch.optim.AdamW(masters.tensors, lr=3e-3)
    model.load_state_dict(pretrained(data))  # fault
    if run.dtype == torch.float16 or not run.fault:  # fault
        masters.read_model()
    for step, (images, labels) in enumerate(batches(data, 64), 1):
        model.zero_grad()
        loss = F.cross_entropy(model(images.to(run.dtype)).float(), labels)
        loss.backward()
        masters.step(optimizer)
        show(step, loss)


if __name__ == "__main__":
    main()
