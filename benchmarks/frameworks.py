"""The frameworks' own calls, with memlease's hook and without, each in a process of its own."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

import gpu
import memlease as ml
import rig
from figures import Figure, Findings, GiB, KiB, MiB, ratio, size_text
from remote import Remote

_TORCH_CUDA = rig.ROOT / ".venv-torch-cuda" / "bin" / "python"
_EMPTY = {
    "numpy": "empty(size, byte)",
    "cupy": "empty(size, byte)",
    "torch": "empty(size, dtype=byte, device=device)",
}


def run(quick: bool) -> Findings:
    pairs, rounds = (200, 1) if quick else (10_000, 15)
    real = not os.environ.get("BENCHMARK_STAND_IN") and gpu.real_gpu()
    note = (
        f"GPU and driver: {real}."
        if real
        else (
            "CuPy and PyTorch ran over the stand-in driver. A warm allocation is work on the host, "
            "but these are not figures from a GPU machine."
        )
    )
    with contextlib.ExitStack() as stack:
        env = {} if real else stack.enter_context(rig.stand_in_gpu(2 * GiB))
        daemon = stack.enter_context(rig.daemon(env, gpu_capacity=GiB))
        compare = partial(_Rivals, address=daemon.address, env=env, rounds=rounds)
        with compare("numpy") as rivals:
            figures = [rivals.empty(size, pairs, 1.2) for size in (64, KiB, 16 * KiB)]
            sizes = [MiB] if quick else [MiB, 16 * MiB, 64 * MiB]
            figures += map(rivals.temporaries, sizes)
        with compare("cupy") as rivals:
            figures += [rivals.empty(size, pairs, 1) for size in (256, MiB)]
        python = sys.executable if _has_cuda_torch() else str(_TORCH_CUDA)
        if quick or not Path(python).exists():
            note += " PyTorch is left out: it needs the full form, after `make test-torch-cuda`."
        else:
            with compare("torch", python=python) as rivals:
                figures += [rivals.empty(size, pairs, 1.05) for size in (256, MiB)]
    return Findings("the frameworks' hooks, against their own allocators", figures, note)


def _has_cuda_torch() -> bool:
    found = importlib.util.find_spec("torch")
    return bool(found) and Path(found.origin).with_name("lib").joinpath("libc10_cuda.so").exists()


class _Rivals(contextlib.ExitStack):
    def __init__(
        self,
        name: str,
        address: Path,
        env: Mapping[str, str],
        rounds: int,
        python: str = sys.executable,
    ) -> None:
        super().__init__()
        self._name, self._rounds = name, rounds
        self._sides = [
            self.enter_context(Remote(Program, name, each, python=python, env=env))
            for each in (address, None)
        ]

    def empty(self, size: int, pairs: int, bound: float) -> Figure:
        what = f"{size_text(size)}: {self._name}.empty and free, hooked / plain"
        return ratio(what, *self._times("empty", size, pairs), ("at most", bound))

    def temporaries(self, size: int) -> Figure:
        what = f"{size_text(size)} temporaries: a NumPy program, hooked / plain"
        return ratio(what, *self._times("temporaries", size), ("under", 1))

    def _times(self, method: str, *arguments: int) -> Iterator[float]:
        variants = {side: partial(getattr(side, method), *arguments) for side in self._sides}
        return iter(rig.interleave(variants, self._rounds).values())


class Program:
    def __init__(self, name: str, address: Path | None) -> None:
        self._name, self._module = name, importlib.import_module(name)
        if address:
            ml.connect(address)
            getattr(ml, name).install()
        if name == "cupy":  # Until it has made a context current, each query of CUDA's is slow.
            self._module.cuda.Device().synchronize()

    def empty(self, size: int, pairs: int) -> float:
        module = self._module
        names = {"empty": module.empty, "size": size, "byte": np.dtype("u1")}
        if self._name == "torch":
            names |= {"byte": module.uint8, "device": module.device("cuda", 0)}
        return rig.repeated(_EMPTY[self._name], pairs, **names)()

    def temporaries(self, size: int) -> float:
        """Steps of a diffusion, written as people write them."""

        def diffuse(grid: np.ndarray) -> np.ndarray:
            for _ in range(max(64 * MiB // size, 2)):
                around = sum(np.roll(grid, step, axis) for step in (1, -1) for axis in (0, 1))
                grid = grid + 0.1 * (around - 4 * grid)
            return grid

        return rig.seconds(diffuse, np.ones((size // 8 // 512, 512)))
