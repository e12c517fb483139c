"""Language models, on sentences that count upwards through a small part of their vocabulary."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from task import Batch, Task, own_loss
from torch import Tensor, nn

VOCABULARY, WORDS = 128, 16
PAD, MASK, FIRST_WORD = 0, 3, 4
IGNORED = -100
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "pad_token_id": PAD}


def sentences(count: int = 8, length: int = 16) -> Batch:
    """Padded on the right."""
    tokens = FIRST_WORD + (torch.randint(WORDS, (count, 1)) + torch.arange(length)) % WORDS
    real = torch.arange(length) < torch.randint(length // 2, length + 1, (count, 1))
    return {"input_ids": tokens.where(real, PAD), "attention_mask": real.long(), "labels": tokens.where(real, IGNORED)}


def masked_sentences() -> Batch:
    batch = sentences(count=16)
    hidden = (torch.rand(batch["input_ids"].shape) < 0.15) & batch["attention_mask"].bool()
    return batch | {
        "input_ids": batch["input_ids"].masked_fill(hidden, MASK),
        "labels": batch["labels"].where(hidden, IGNORED),
    }


def bert() -> Task:
    from transformers import BertConfig, BertForMaskedLM

    model = BertForMaskedLM(BertConfig(**SMALL, num_attention_heads=4, intermediate_size=128))
    return Task(model, masked_sentences, own_loss, rate=2e-3, clip=1.0, evaluates=True)


def t5() -> Task:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=VOCABULARY, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, decoder_start_token_id=PAD
    )
    return Task(T5ForConditionalGeneration(config), sentences, own_loss, clip=1.0)


def llama() -> Task:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**SMALL, num_attention_heads=4, num_key_value_heads=2, intermediate_size=128, use_cache=False)
    return Task(LlamaForCausalLM(config), sentences, own_loss, clip=1.0, evaluates=True)


def mixtral() -> Task:
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        **SMALL,
        num_attention_heads=4,
        num_key_value_heads=2,
        intermediate_size=64,
        num_local_experts=4,
        output_router_logits=True,
        use_cache=False,
    )
    return Task(MixtralForCausalLM(config), sentences, own_loss, clip=1.0)


def mamba() -> Task:
    from transformers import MambaConfig, MambaForCausalLM

    return Task(MambaForCausalLM(MambaConfig(**SMALL, state_size=8, use_cache=False)), sentences, own_loss, clip=1.0)


def distilgpt2_lora() -> Task:
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2LMHeadModel

    base = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)
    adapters = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True)
    return Task(get_peft_model(base, adapters), partial(sentences, 2, 8), own_loss, rate=2e-3, clip=1.0)


class WordGRU(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 64, padding_idx=PAD)
        self.gru = nn.GRU(64, 64, num_layers=2, dropout=0.1, batch_first=True)
        self.head = nn.Linear(64, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.gru(self.embedding(tokens))[0])


def gru() -> Task:
    def loss(model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch["input_ids"][:, :-1]).flatten(0, 1), batch["labels"][:, 1:].flatten())

    return Task(WordGRU(), sentences, loss, rate=3e-3, clip=0.25, evaluates=True)
