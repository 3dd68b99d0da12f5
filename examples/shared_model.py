"""Four workers serve one shared copy of a language model. One worker is killed and restarted.

    python examples/shared_model.py cpu    # For a GPU, pass cuda.

This example needs PyTorch and transformers, and downloads about 350 MB on its first run.
"""

import multiprocessing
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import memlease as ml

MODEL = "distilbert/distilgpt2"
DEVICE = sys.argv[1] if sys.argv[1:] else "cpu"
NAME = f"{MODEL} on {DEVICE}"


def load() -> PreTrainedModel:
    print("loading the weights", flush=True)
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).to(DEVICE)


def serve(requests):
    model = ml.torch.shared_model(NAME, load)  # Only the first worker calls `load`.
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    while True:
        prompt = tokenizer(requests.recv(), return_tensors="pt").to(DEVICE)
        tokens = model.generate(**prompt, max_new_tokens=4, pad_token_id=tokenizer.eos_token_id)
        requests.send(tokenizer.decode(tokens[0]))


class Worker:
    def __init__(self):
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.Process(target=serve, args=[theirs], daemon=True)
        self.process.start()

    def ask(self, prompt):
        self.pipe.send(prompt)
        print(f"pid {self.process.pid}: {self.pipe.recv()!r}", flush=True)


if __name__ == "__main__":
    workers = [Worker() for _ in range(4)]
    for worker in workers:
        worker.ask("Four workers share")

    workers[0].process.kill()
    workers[0] = Worker()
    for worker in workers:
        worker.ask("Four workers share")

    used = sum(device["usedBytes"] for device in ml.stats()["devices"])
    print(f"together they use {used >> 20} MiB")
    ml.delete(NAME)  # Otherwise the daemon would keep the weights after this program exits.
