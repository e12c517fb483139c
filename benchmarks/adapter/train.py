"""LoRA on a pretrained MiniLM, under Hugging Face's Trainer. With several ranks, the Trainer shards it with FSDP2."""

import itertools
import os
import sys

from accelerate import DistributedType, PartialState
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

NAME = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = ("film", "meal", "hotel", "book", "concert", "journey", "lecture", "garden")
WORDS = (("dull", "awful", "poor", "tiring"), ("lovely", "superb", "great", "moving"))
FORMS = ("The {} was {}.", "I found the {} {}.", "That {} is really {}.", "What a {1} {0} it was.")

ranks = int(os.environ.get("WORLD_SIZE", 1))
sharding = {}
if ranks > 1:
    # Accelerate enables FSDP only on accelerators, although FSDP also works on CPUs.
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
    config = {"version": 2, "transformer_layer_cls_to_wrap": "BertLayer"}
    sharding = {"fsdp": True, "fsdp_config": config, "accelerator_config": {"use_configured_state": True}}

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
rows = [
    {**tokenizer(form.format(thing, word), padding="max_length", max_length=12), "labels": label}
    for form, thing, (label, words) in itertools.product(FORMS, THINGS, enumerate(WORDS))
    for word in words
]
base = AutoModelForSequenceClassification.from_pretrained(NAME, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"]))
arguments = TrainingArguments(
    sys.argv[1],
    use_cpu=True,
    bf16="--bf16" in sys.argv,
    per_device_train_batch_size=16 // ranks,
    # Otherwise the Trainer multiplies the loss by the number of ranks, though this model's loss is already a mean.
    average_tokens_across_devices=False,
    learning_rate=5e-3,
    warmup_steps=2,
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
    **sharding,
)
Trainer(model, arguments, train_dataset=rows).train()
