"""Six small training jobs of different kinds, on generated data: `python jobs.py NAME STEPS`. Each prints its loss."""

import argparse
import itertools

import torch
import torch.nn.functional as F
from torch import nn


def bf16():
    return torch.autocast("cpu", torch.bfloat16)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def mlp(*sizes):
    layers = [x for pair in itertools.pairwise(sizes) for x in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1])


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.mlp = nn.LayerNorm(width), nn.Linear(width, 3 * width), mlp(width, width, width)

    def forward(self, h):
        q, k, v = self.qkv(self.norm(h))[:, None].chunk(3, -1)
        h = h + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
        return h + F.dropout(self.mlp(self.norm(h)), 0.05)


class LanguageModel(nn.Module):
    def __init__(self, tokens, width, layers):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(tokens, width), nn.Sequential(*map(Block, [width] * layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, tokens)

    def forward(self, tokens):
        h = self.norm(self.blocks(self.embedding(tokens)))
        return self.head(h)  # the logits


def language(options):
    """Softmax ignores a constant that is added to all logits, so in fp32 `--drift` would change nothing."""
    successors = (torch.randn(64, 64) * 3).softmax(-1)
    text = [torch.zeros(4096, dtype=torch.long)]
    for _ in range(32):
        text.append(torch.multinomial(successors[text[-1]], 1)[:, 0])
    text, model = torch.stack(text, 1), LanguageModel(options.vocabulary, 32, options.layers)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0)
    while True:
        batch = text[torch.randint(len(text), [options.batch])]
        with bf16():
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        descend(optimizer, loss)
        model.head.bias.data += options.drift
        yield loss


def images(options):
    """A convolutional network with BatchNorm, in fp16. The loss scale grows until a step overflows, again and again."""
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 10)
    model, patterns = nn.Sequential(*layers), torch.randn(10, 1, 8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=1e-4)
    scaler = torch.amp.GradScaler("cpu", growth_interval=50)
    while True:
        labels = torch.randint(10, [16])
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(patterns[labels] + 2 * torch.randn(16, 1, 8, 8)), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        yield loss


def memorising(options):
    """A classifier that learns a few samples by heart, so that its loss falls to nearly 0."""
    model, inputs, labels = mlp(16, 64, 64, 10), torch.randn(128, 16), torch.randint(10, [128])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    while True:
        batch = torch.randint(128, [32])
        with bf16():
            loss = F.cross_entropy(model(inputs[batch]), labels[batch])
        descend(optimizer, loss)
        yield loss


def on_a_ring(count):
    return F.normalize(torch.randn(count, 2)) + 0.1 * torch.randn(count, 2)


def denoising(options):
    """A diffusion model, with a squared error and gradient accumulation."""
    model = mlp(3, 48, 48, 2)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    while True:
        for _ in range(2):
            noise, time = torch.randn(32, 2), torch.rand(32, 1)
            with bf16():
                predicted = model(torch.cat([(1 - time).sqrt() * on_a_ring(32) + time.sqrt() * noise, time], 1))
            (loss := F.mse_loss(predicted.float(), noise) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def adversarial(options):
    """A GAN with two optimizers, whose losses are signed and do not fall."""
    generator, critic = mlp(4, 32, 2), mlp(2, 32, 32, 1)
    of_critic, of_generator = (torch.optim.Adam(x.parameters(), 1e-3, (0.5, 0.99)) for x in (critic, generator))
    while True:
        with bf16():
            fake = generator(torch.randn(32, 4))
            scores = critic(on_a_ring(32)).float(), critic(fake.detach()).float()
        descend(of_critic, F.relu(1 - scores[0]).mean() + F.relu(1 + scores[1]).mean())
        with bf16():
            loss = -critic(fake).float().mean()
        descend(of_generator, loss)
        yield loss


def policy(options):
    """A policy gradient. Its loss is signed and near 0, and it samples its actions without gradients."""
    model, rewards = mlp(8, 32, 4), torch.randn(8, 4)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    while True:
        states = torch.randn(64, 8)
        with torch.no_grad(), bf16():
            actions = torch.distributions.Categorical(logits=model(states).float()).sample()
        reward = (states @ rewards).gather(1, actions[:, None])[:, 0]
        with bf16():
            choices = torch.distributions.Categorical(logits=model(states).float())
        loss = -(choices.log_prob(actions) * (reward - reward.mean())).mean() - 0.01 * choices.entropy().mean()
        descend(optimizer, loss)
        yield loss


if __name__ == "__main__":
    jobs = {x.__name__: x for x in (language, images, memorising, denoising, adversarial, policy)}
    parser = argparse.ArgumentParser()
    parser.add_argument("name", choices=jobs)
    parser.add_argument("steps", type=int)
    parser.add_argument("--drift", type=float, default=0.0, help="what each step adds to the language model's logits")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--vocabulary", type=int, default=64)
    parser.add_argument("--batch", type=int, default=8)
    options = parser.parse_args()
    torch.manual_seed(0)
    for step, loss in zip(range(1, options.steps + 1), jobs[options.name](options), strict=False):
        # One write for the whole line, so that a finding of convcheck's cannot land inside it.
        print(f"step {step} loss {loss.item()}\n", end="", flush=True)
