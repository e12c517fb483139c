"""A Transformers Trainer script that keeps one checkpoint in an absolute folder, and pushes it to the Hub."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=16, n_layer=1, n_head=2))
rows = [{"input_ids": x, "labels": x} for x in (torch.arange(8) + torch.randint(8, (64, 1)))]
arguments = TrainingArguments(
    sys.argv[1],
    max_steps=100,
    save_steps=2,
    save_total_limit=1,
    push_to_hub=True,
    hub_model_id="someone/model",
    use_cpu=True,
    report_to=[],
)
Trainer(model, arguments, train_dataset=rows).train()
