"""Three processes with a model each take turns on a device that holds only one.

    memlease serve --cpu-capacity 400MiB --gpu-capacity 400MiB &
    python examples/take_turns.py cpu    # Or cuda:0.

Nothing is reloaded, and nothing is told whose turn it is.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import memlease as ml

MODELS = [
    "distilbert/distilgpt2",
    "distilbert/distilbert-base-uncased",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
]
TURNS = 3


def serve(rank: int, device: str, port: int) -> str:
    import torch
    import transformers

    torch.set_grad_enabled(False)
    tokens = torch.arange(100, 116, device=device).unsqueeze(0)
    model = transformers.AutoModel.from_pretrained(MODELS[rank])
    alone = model.to(device)(tokens).last_hidden_state

    region = ml.torch.adopt(model.cpu(), "model", device, timeout=300)
    region.park()
    ml.group_barrier("127.0.0.1", port, len(MODELS), rank)

    moved = 0
    for _ in range(TURNS):
        with region.awake():  # Waits while another has its turn.
            if not torch.equal(model(tokens).last_hidden_state, alone):
                raise AssertionError(f"{MODELS[rank]} gave another output")
        ml.group_barrier("127.0.0.1", port, len(MODELS), rank)
        moved += region.state == "asleep"
    return f"{MODELS[rank]}: the same output in {TURNS} turns, and moved out after {moved}"


def main() -> None:
    device, count = sys.argv[1], len(MODELS)
    port = ml.create_mm_server("127.0.0.1", 0)
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as workers:
        print(*workers.map(serve, range(count), [device] * count, [port] * count), sep="\n")


if __name__ == "__main__":
    main()
