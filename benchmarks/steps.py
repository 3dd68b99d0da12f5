"""Measuring one training step's time, and its memory as the kernel reports it."""

import contextlib
import ctypes
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from xxhash import xxh3_64

from memlease._internal.training.pytorch.backend import TorchBackend

_PROCESS = Path("/proc/self")


class Step(NamedTuple):
    seconds: float
    rise: int  # The peak resident size, less the resident size before the step.
    digest: str  # A hash of the gradients.


def measure(
    model: torch.nn.Module, loss: Callable[[], Any], context: Any = None, *, trim: bool = True
) -> Step:
    """Run one step. Without `trim`, PyTorch reuses what `malloc` kept, which hides the rise."""
    model.zero_grad()
    torch.manual_seed(0)
    if trim:
        _trim()
    (_PROCESS / "clear_refs").write_text("5")  # This resets the peak resident size.
    before, start = status("VmRSS"), time.perf_counter()
    with context or contextlib.nullcontext():
        loss().backward()
    seconds, rise = time.perf_counter() - start, status("VmHWM") - before
    digest = xxh3_64()
    for parameter in model.parameters():
        digest.update(parameter.grad.contiguous().numpy())
    return Step(seconds, rise, digest.hexdigest())


@contextlib.contextmanager
def trimming(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Trim `malloc` before each module, so that a baseline's rise excludes freed memory."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(_trim))
        yield


@contextlib.contextmanager
def timing_fingerprints() -> Iterator[list[float]]:
    seconds, fingerprint = [], TorchBackend.fingerprint

    def timed(backend: TorchBackend, data: Any) -> Any:
        start = time.perf_counter()
        result = fingerprint(backend, data)
        seconds.append(time.perf_counter() - start)
        return result

    with mock.patch.object(TorchBackend, "fingerprint", timed):
        yield seconds


def _trim(*_: object) -> None:
    ctypes.CDLL(None).malloc_trim(0)


def status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", (_PROCESS / "status").read_text())[1]) << 10
