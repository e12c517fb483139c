"""8 steps of LoRA on the pretrained distilgpt2, under Hugging Face's Trainer."""

from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

NAME, TOKENS = "distilbert/distilgpt2", 32

set_seed(0)
ids = AutoTokenizer.from_pretrained(NAME)(Path(__file__).read_text())["input_ids"]
rows = [{"input_ids": ids[at : at + TOKENS], "labels": ids[at : at + TOKENS]} for at in range(0, len(ids) - TOKENS, 8)]
model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), LoraConfig(task_type="CAUSAL_LM", r=8))
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    max_steps=8,
    per_device_train_batch_size=4,
    learning_rate=2e-3,
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=rows).train()
