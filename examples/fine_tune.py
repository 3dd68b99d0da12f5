"""Fine-tunes a language model, and then generates a continuation of each line of standard input.

This is an ordinary transformers program that does not import memlease. Run it with `memlease run`:

    echo "Errors should" | memlease run --quota 2GiB -- python fine_tune.py
"""

import argparse
import codecs
import contextlib
import gc
import io
import sys
import tempfile

import torch
import transformers

with contextlib.redirect_stdout(io.StringIO()):
    import this  # The Zen of Python is the training text.

LENGTH, BATCH, STEPS = 64, 4, 4


def fine_tune(model, tokenizer, compile_mode):
    tokens = tokenizer(codecs.decode(this.s, "rot13")).input_ids
    windows = [tokens[start : start + LENGTH] for start in range(0, 8 * BATCH * STEPS, 8)]
    with tempfile.TemporaryDirectory() as directory:
        settings = transformers.TrainingArguments(
            directory,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
            torch_compile_mode=compile_mode,
        )
        examples = [{"input_ids": window, "labels": window} for window in windows]
        trainer = transformers.Trainer(model, settings, train_dataset=examples)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
    parser.add_argument("--compile", metavar="MODE", help="for training, such as reduce-overhead")
    parser.add_argument("--cache", help="for generating, such as static")
    options = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    losses = fine_tune(model, tokenizer, options.compile)
    gc.collect()  # Frees the trainer, and with it the optimizer's state.
    print(*losses, flush=True)

    model.eval()
    for line in sys.stdin:
        prompt = tokenizer(line.strip(), return_tensors="pt").to(model.device)
        output = model.generate(
            **prompt, max_new_tokens=12, do_sample=False, cache_implementation=options.cache
        )
        print(repr(tokenizer.decode(output[0])), flush=True)


if __name__ == "__main__":
    main()
