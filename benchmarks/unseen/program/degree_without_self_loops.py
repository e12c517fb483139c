"""pyg-team/pytorch_geometric#48: a graph convolution counts each node's degree before it adds the self-loops, so nodes
with few neighbours are weighted too much, and those with none are erased."""

import torch
import torch.nn.functional as F
from networks import token_loss
from torch import Tensor, nn
from training import STEPS, Batch, clusters, evaluate, fit, split, start

NODES = 32
GRAPHS = 4


def graphs(count: int) -> Batch:
    """Each node's features followed by its row of the adjacency matrix, and its class. Edges favour equal classes."""
    features, labels = (x.unflatten(0, (count, NODES)) for x in clusters(count * NODES))
    chance = torch.where(labels[:, :, None] == labels[:, None], 0.7, 0.02)
    edges = (torch.rand(chance.shape, generator=torch.Generator().manual_seed(2)) < chance).triu(1)
    return torch.cat([features, (edges | edges.mT).float()], dim=-1), labels


class GraphConvolution(nn.Module):
    def __init__(self, inputs: int, outputs: int, fault: bool) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs)
        self.fault = fault

    def forward(self, x: Tensor, adjacency: Tensor) -> Tensor:
        with_loops = adjacency + torch.eye(NODES)
        degree = (adjacency if self.fault else with_loops).sum(-1, keepdim=True)  # fault
        weight = degree.rsqrt().masked_fill(degree == 0, 0)
        return (weight * with_loops * weight.mT) @ self.linear(x)


class Model(nn.Module):
    def __init__(self, fault: bool) -> None:
        super().__init__()
        self.first = GraphConvolution(32, 32, fault)
        self.second = GraphConvolution(32, 10, fault)

    def forward(self, features: Tensor, adjacency: Tensor) -> Tensor:
        return self.second(F.relu(self.first(features, adjacency)), adjacency)


def main() -> None:
    run = start()
    model = Model(run.fault)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    data, held_out = split(graphs(STEPS * GRAPHS + 64), GRAPHS)

    def loss_of(nodes: Tensor, labels: Tensor) -> Tensor:
        return token_loss(model(nodes[..., :-NODES], nodes[..., -NODES:]), labels)

    fit(run, optimizer, data, loss_of)
    evaluate(run, held_out, loss_of)


if __name__ == "__main__":
    main()
