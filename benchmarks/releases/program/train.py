"""Trains a tiny Llama with Hugging Face's Trainer. Each step accumulates micro-batches with unequal token counts."""

import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

VOCABULARY, LENGTH = 64, 32


def make_sample(generator):
    """Count upwards from a random token. As in instruction tuning, a prompt of random length has no labels."""
    start, prompt = (int(torch.randint(1, limit, (), generator=generator)) for limit in (VOCABULARY, LENGTH - 1))
    tokens = (start + torch.arange(LENGTH)) % VOCABULARY
    return {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(LENGTH) < prompt, -100)}


generator = torch.Generator().manual_seed(0)
samples = [make_sample(generator) for _ in range(512)]
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=VOCABULARY, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)
arguments = TrainingArguments(
    tempfile.mkdtemp(),
    max_steps=20,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    learning_rate=3e-3,
    bf16=True,
    use_cpu=not torch.cuda.is_available(),
    save_strategy="no",
    report_to=[],
)
Trainer(LlamaForCausalLM(config), arguments, train_dataset=samples).train()
