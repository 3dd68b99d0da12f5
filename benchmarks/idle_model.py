"""A call to a shared model that was swapped out to disk, against a plain read of its bytes."""

from functools import partial

import torch

import memlease as ml
import rig
from figures import Findings, MiB, duration, ratio, size_text
from swap import PlainFile, random_pages

_WIDTH = 2048  # A layer has 16 MiB.


def run(quick: bool) -> Findings:
    layers, rounds = (2, 1) if quick else (64, 7)
    size, row = layers * 16 * MiB, torch.ones(_WIDTH)

    def load() -> torch.nn.Module:
        linear = partial(torch.nn.Linear, _WIDTH, _WIDTH, bias=False)
        return torch.nn.Sequential(*(linear() for _ in range(layers))).requires_grad_(False)

    with rig.daemon(cpu_capacity=size * 3 // 2) as daemon, ml.connect(daemon.address):
        first, second = (ml.torch.shared_model(name, load) for name in ("first", "second"))
        answer = first(row)
        file = PlainFile(daemon.swap_dir / "plain", random_pages(size))
        file.write()

        def displacing() -> float:
            second(row)
            return rig.seconds(first, row)

        def with_room() -> float:
            ml.torch.sleep(first)
            ml.torch.sleep(second)
            return rig.seconds(first, row)

        def resident() -> float:
            first(row)
            return rig.seconds(first, row)

        variants = {"displacing": displacing, "room": with_room, "resident": resident}
        times = rig.interleave(variants | {"read": partial(rig.seconds, file.read)}, rounds)
        if not torch.equal(first(row), answer):
            raise AssertionError("the model gives another answer after it was swapped")
    what, target = f"a call to a model of {size_text(size)}", ("at most", 1.2)
    figures = [
        ratio(f"{what} that displaces another / read", times["displacing"], times["read"], target),
        ratio(f"{what} that has room / read", times["room"], times["read"], target),
        duration("a call to the resident model", times["resident"]),
    ]
    note = (
        "The plain read bypasses the page cache, and goes into memory that has its pages already."
    )
    return Findings("a call to a model that was swapped out", figures, note)
