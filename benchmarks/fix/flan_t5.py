"""Fine-tunes the query and value projections of google/flan-t5-small to say which of two numbers is larger."""

import argparse
import random

import torch
from transformers import AutoTokenizer, T5ForConditionalGeneration

MODEL = "google/flan-t5-small"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("precision", choices=("fp32", "fp16"))
parser.add_argument("--steps", type=int, default=1000)
options = parser.parse_args()
torch.manual_seed(0)
numbers = random.Random(0)

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = T5ForConditionalGeneration.from_pretrained(MODEL).train()
for name, weight in model.named_parameters():
    weight.requires_grad = name.endswith((".q.weight", ".v.weight"))
optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], 1e-4)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**8, enabled=options.precision == "fp16")

for step in range(1, options.steps + 1):
    pairs = [numbers.sample(range(1, 10), 2) for _ in range(2)]
    questions, answers = [f"Larger: {a} or {b}?" for a, b in pairs], [f"It is {max(pair)}" for pair in pairs]
    batch = tokenizer(questions, text_target=answers, padding=True, return_tensors="pt")
    with torch.autocast("cpu", torch.float16, enabled=options.precision == "fp16"):
        loss = model(**batch).loss
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step} loss {loss.item():.5g}")
