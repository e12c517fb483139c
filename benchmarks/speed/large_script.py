"""Three fp16 steps of a 100M-parameter transformer. With `bare`, it uses convcheck's kernels but no observer."""

import resource
import sys

import torch
from torch import nn

if "bare" in sys.argv:  # a CPU's own fp16 kernels would take minutes
    from convcheck.observe.start import apply_numerics
    from convcheck.trace.run_plan import Numerics

    kernels = apply_numerics(Numerics())

WORDS, WIDTH = 20_000, 768
torch.manual_seed(0)
layers = [nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, 0, batch_first=True, norm_first=True) for _ in range(10)]
model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
scaler = torch.amp.GradScaler("cpu", 1024)
for tokens in torch.randint(WORDS, (3, 2, 65)):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
