"""A Hugging Face Trainer on a tiny GPT-2, built from a configuration so that nothing is downloaded."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=16, n_embd=32, n_layer=2, n_head=2))
if "--fault" in sys.argv:
    model.transformer.h[1].mlp.c_fc.weight.register_hook(lambda gradient: gradient * 2)
rows = (torch.randint(32, (512, 1)) + torch.arange(16)) % 32
arguments = TrainingArguments(
    sys.argv[1],
    use_cpu=not torch.cuda.is_available(),
    bf16="--bf16" in sys.argv,
    fp16="--fp16" in sys.argv,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    learning_rate=5e-3,
    warmup_steps=3,
    report_to="none",
    disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows]).train()
