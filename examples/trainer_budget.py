"""Trains a small Llama with transformers' `Trainer`, within a memory budget, and prints the losses.

python trainer_budget.py 40MiB
"""

import argparse
import tempfile

import torch
import transformers

import memlease as ml

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("budget", nargs="?", default="auto", help='a size, "auto" or "none"')
options = parser.parse_args()

transformers.set_seed(0)
config = transformers.LlamaConfig(
    vocab_size=256,
    hidden_size=64,
    intermediate_size=176,
    num_hidden_layers=8,
    num_attention_heads=4,
    attention_dropout=0.1,
    use_cache=False,
)
model = transformers.LlamaForCausalLM(config)
examples = [{"input_ids": row, "labels": row} for row in torch.randint(256, (48, 128))]

with tempfile.TemporaryDirectory() as directory:
    settings = transformers.TrainingArguments(
        directory,
        num_train_epochs=1,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = transformers.Trainer(model, settings, train_dataset=examples)
    trainer.remove_callback(transformers.PrinterCallback)
    if options.budget != "none":
        ml.huggingface.set_budget(trainer, options.budget)  # No other change is needed.
    trainer.train()

print(*(entry["loss"] for entry in trainer.state.log_history if "loss" in entry))
