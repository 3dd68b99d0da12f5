"""The pause for a checkpoint, and the time to load it after a restart, against a bare copy."""

import contextlib
import tempfile
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import rig
from figures import Findings, GiB, Median, MiB, ratio, size_text
from remote import Remote

_LAYERS = 8
_WIDTH = 1024  # With these, the state takes 1 GiB.
_SHAPES = {"qkv": (3, 1), "out": (1, 1), "up": (10 / 3, 1), "down": (1, 10 / 3)}


def run(quick: bool) -> Findings:
    width, rounds = (64, 1) if quick else (_WIDTH, 9)
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(rig.daemon(cpu_capacity=5 * GiB)).address
        disk = stack.enter_context(rig.scratch())
        tmpfs = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        with Remote(job, address, width) as first:
            size, count = first.describe()
            first.pause("async_save", None)  # Both of the kept saves get their memory.
            ways = {
                "bare": first.copy,
                "async_save": partial(first.pause, "async_save", None),
                "save": partial(first.pause, "save", None),
                "disk": partial(first.pause, "async_save", disk),
                "tmpfs": partial(first.pause, "async_save", tmpfs),
            }
            pauses = rig.interleave(ways, rounds)

        def restart(folder: Path | None) -> tuple[float, float]:
            with Remote(job, address, width) as later:
                return later.load(folder), later.copy()

        loads = [[restart(folder) for folder in (None, disk)] for _ in range(1 if quick else 5)]

    def pause(what: str, way: str, target: tuple[str, float] | None = None) -> Any:
        return ratio(f"the pause: {what} / a bare copy", pauses[way], pauses["bare"], target)

    def load(what: str, way: int, target: tuple[str, float] | None = None) -> Any:
        ours, bare = map(Median.of, zip(*(each[way] for each in loads), strict=True))
        return ratio(f"a new process's load {what} / a bare copy", ours, bare, target)

    figures = [
        pause("async_save to memlease", "async_save", ("at most", 1.25)),
        pause("save to memlease", "save", ("at most", 1.25)),
        pause("PyTorch's async_save to disk", "disk"),
        pause("PyTorch's async_save to tmpfs", "tmpfs"),
        load("from memlease", 0, ("at most", 1.5)),
        load("by PyTorch from the page cache", 1),
    ]
    note = (
        f"A model and Adam's state: {size_text(size // MiB * MiB)} in {count} tensors, on one "
        "rank. The bare copy is one `copy_` of as many bytes between two tensors that have their "
        "pages. A load is timed from making the reader, after the imports and the model."
    )
    return Findings("checkpoints", figures, note)


class Job:
    def __init__(self, width: int) -> None:
        import torch
        import torch.distributed.checkpoint as dcp

        import memlease as ml

        shapes = {}
        for layer in range(_LAYERS):
            for name, (rows, columns) in _SHAPES.items():
                shapes[f"{layer}.{name}.weight"] = int(rows * width), int(columns * width)
                shapes[f"{layer}.{name}.bias"] = (int(rows * width),)
        self._state = {
            kind: {key: torch.full(shape, -1.0) for key, shape in shapes.items()}
            for kind in ("model", "exp_avg", "exp_avg_sq")
        }
        self._tensors = [each for kind in self._state.values() for each in kind.values()]
        self._pair = [torch.ones(self.describe()[0] // 4) for _ in range(2)]
        self._dcp, self._writer, self._reader = (
            dcp,
            ml.torch.CheckpointWriter,
            ml.torch.CheckpointReader,
        )

    def describe(self) -> tuple[int, int]:
        return sum(each.nbytes for each in self._tensors), len(self._tensors)

    def copy(self) -> float:
        return rig.seconds(self._pair[0].copy_, self._pair[1])

    def pause(self, function: str, folder: Path | None) -> float:
        for tensor in self._tensors:
            tensor.fill_(7)
        start = time.perf_counter()
        writer = self._dcp.FileSystemWriter(folder) if folder else self._writer("job")
        result = getattr(self._dcp, function)(self._state, storage_writer=writer)
        seconds = time.perf_counter() - start
        if function == "async_save":
            result.result()
        return seconds

    def load(self, folder: Path | None) -> float:
        start = time.perf_counter()
        reader = self._dcp.FileSystemReader(folder) if folder else self._reader("job")
        self._dcp.load(self._state, storage_reader=reader)
        seconds = time.perf_counter() - start
        if not all((tensor == 7).all() for tensor in self._tensors):
            raise AssertionError("the state came back changed")
        return seconds


@contextlib.contextmanager
def job(address: Path, width: int) -> Iterator[Job]:
    import memlease as ml

    warnings.filterwarnings("ignore", "torch.distributed is|Detected an existing checkpoint")
    with ml.connect(address):
        yield Job(width)
