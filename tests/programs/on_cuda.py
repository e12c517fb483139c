"""A program that says "cuda", as most do: attention, an LSTM and dropout. Each word switches on one change."""

import sys
import warnings

import torch
from torch import nn
from torch.nn import functional

given = dict(word.partition("=")[::2] for word in sys.argv[1:])
device = given.get("device", "cuda")
dtype = torch.bfloat16 if "bf16" in given else torch.float16
torch.backends.cudnn.benchmark = True
if "flash_only" in given:
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_math_sdp(False)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.qkv = nn.Linear(8, 16), nn.Linear(16, 48)
        self.lstm = nn.LSTM(16, 16, 2, dropout=0.1, batch_first=True)
        self.deep = nn.Sequential(*(nn.LayerNorm(16) for _ in range(int(given.get("depth", 0)))))
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(16, 4)

    def forward(self, x):
        x = self.first(x)
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        options = {"dropout_p": 0.1}
        if "masked" in given:
            options = {"attn_mask": torch.ones(len(x), 2, 8, 8, dtype=torch.bool, device=x.device)}
        if "grouped" in given:
            key, value, options["enable_gqa"] = key[:, :1], value[:, :1], True
        x = x + functional.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2).flatten(2)
        x = self.deep(x + self.lstm(x)[0]).mean(1)
        if "bad_log" in given and step >= 3:
            x = x + 0 * (x * 0).log()
        return self.head(self.drop(x))


torch.manual_seed(0)
torch.cuda.manual_seed_all(0)
model = Net().to(device, dtype if "half_weights" in given else torch.float32)
inputs = torch.randn(64, 32, 8, 8).to(device, dtype if "half_weights" in given else torch.float32)
targets = inputs.float().mean(2)[..., :4].argmax(-1)
optimizer = torch.optim.SGD(model.parameters(), float(given.get("lr", 0.5)), momentum=0.5)
scaler = torch.amp.GradScaler("cuda", 1024.0, enabled="fp16" in given and "by_hand" not in given)
scale = torch.tensor(float(given.get("by_hand", 1)), device=device)

for step, (x, y) in enumerate(zip(inputs, targets, strict=True), 1):
    if step == int(given.get("at", 0)):
        exec(given["do"])
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        if "count" in given:
            torch.cuda.set_sync_debug_mode("warn")
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype, enabled="fp16" in given or "bf16" in given):
            loss = functional.cross_entropy(model(x), y)
        scaler.scale(scale * loss if "by_hand" in given else loss).backward()
        if "by_hand" in given:
            torch._foreach_div_([p.grad for p in model.parameters()], scale)
        scaler.step(optimizer)
        scaler.update()
    if "count" in given:
        print("waits", step, sum("called a synchronizing" in str(wait.message) for wait in waits))
