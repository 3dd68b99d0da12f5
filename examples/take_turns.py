"""A generator writes text and a trainer learns from it, on a device that is too small for both.

    memlease serve --cpu-capacity 360MiB --gpu-capacity 360MiB &
    python examples/take_turns.py cpu    # For a GPU, pass cuda.

Neither process swaps its model out explicitly. Each parks its region, and memlease puts the region
to sleep when the other process needs the memory.

This example needs PyTorch and transformers, and downloads about 350 MB on its first run.
"""

import sys
from concurrent.futures import ProcessPoolExecutor

import torch
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

import memlease as ml

MODEL = "distilbert/distilgpt2"
DEVICE = sys.argv[1] if sys.argv[1:] else "cpu"
TURNS = 3


def generate():
    tokenizer = GPT2Tokenizer.from_pretrained(MODEL)
    prompt = tokenizer("Two models take turns", return_tensors="pt").to(DEVICE)
    model = GPT2LMHeadModel.from_pretrained(MODEL)  # The weights take 312 MiB.
    region = ml.torch.adopt(model, "generator", DEVICE)
    region.park()

    with ml.Group("turns", 2, 0) as group:
        for _ in range(TURNS):
            group.barrier()
            print(f"the generator was {region.state}", flush=True)
            with region.awake():
                tokens = model.generate(**prompt, max_new_tokens=16, pad_token_id=0)
            group.broadcast(tokenizer.decode(tokens[0]).encode())


def train():
    of_bytes = GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, n_layer=1)
    model = GPT2LMHeadModel(of_bytes)  # The weights take 31 MiB.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)  # Its state takes another 62 MiB.
    region = ml.torch.adopt(model, "trainer", DEVICE)
    ml.torch.adopt(optimizer, "trainer")
    region.park()

    with ml.Group("turns", 2, 1) as group:
        for _ in range(TURNS):
            group.barrier()
            text = torch.tensor([list(group.broadcast(None))], device=DEVICE)
            state = region.state
            with region.awake():
                loss = model(text, labels=text).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            print(f"the trainer was {state}, and has loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    with ProcessPoolExecutor(2) as workers:
        for each in [workers.submit(generate), workers.submit(train)]:
            each.result()
