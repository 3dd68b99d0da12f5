"""The GPU measurements. They launch no kernel, so they run over the stand-in too."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

import memlease as ml
import rig
from figures import Figure, GiB, MiB, duration, ratio, size_text

_BYTE = np.dtype("u1")
_PIECES = 64  # The allocations that the swapped bytes make up, for the baseline.


class Worker:
    def __init__(self, address: Path, quick: bool) -> None:
        self._address = address
        self._pairs, self._rounds = (200, 1) if quick else (20_000, 9)
        self._step, self._swapped = (4 * MiB, 16 * MiB) if quick else (256 * MiB, GiB)
        ml.connect(address)
        _check(cu.cuInit(0))
        _check(cu.cuCtxSetCurrent(_check(cu.cuDevicePrimaryCtxRetain(_check(cu.cuDeviceGet(0))))))

    def warm(self) -> list[Figure]:
        import cupy

        pool = cupy.get_default_memory_pool()
        names = {"ml": ml, "cupy": cupy, "malloc": pool.malloc, "byte": _BYTE}
        rivals = {
            "ml.alloc / CuPy's pool": ("ml.alloc(size, 'gpu0')", "malloc(size)"),
            "ml.empty / cupy.empty": ("ml.empty(size, byte, 'gpu0')", "cupy.empty(size, byte)"),
        }
        figures = []
        for what, (ours, theirs) in rivals.items():
            for size in 256, MiB:
                variant = partial(rig.repeated, count=self._pairs, size=size, **names)
                times = rig.interleave({key: variant(key) for key in (ours, theirs)}, self._rounds)
                figures.append(ratio(f"warm, {size_text(size)}: {what}", *times.values()))
        ml.release_all()
        return figures

    def growth(self) -> list[Figure]:
        def grow(*, direct: bool) -> float:
            blocks = []
            took = rig.seconds(lambda: blocks.append(ml.alloc(self._step, "gpu0")))
            blocks.pop().free(direct=direct)  # `direct` keeps it out of the daemon's cache.
            ml.release_all()
            return took

        def plain() -> float:
            addresses = []
            took = rig.seconds(lambda: addresses.append(_check(cu.cuMemAlloc(self._step))))
            _check(cu.cuMemFree(addresses.pop()))
            return took

        figures = []
        for source, direct in ("the driver", True), ("the daemon's cache", False):
            variants = {"ours": partial(grow, direct=direct), "theirs": plain}
            what = f"growing by {size_text(self._step)} from {source} / cuMemAlloc"
            figures.append(ratio(what, *rig.interleave(variants, self._rounds).values()))
        return figures

    def get(self) -> list[Figure]:
        def first() -> float:
            with ml.Client(self._address) as client:
                return rig.seconds(client.get, "shared")

        ml.put("shared", np.ones(self._step, _BYTE), device="gpu0")
        later = rig.repeated("ml.get('shared')", 100, ml=ml)
        times = rig.interleave({"first": first, "later": later}, self._rounds)
        ml.delete("shared")
        return [duration(f"{key} get of {size_text(self._step)}", times[key]) for key in times]

    def swap(self) -> list[Figure]:
        size = self._swapped
        data = np.frombuffer(np.random.default_rng(0).bytes(size), _BYTE)
        buffer = ml.put("swapped", data, device="gpu0")
        device, pinned = int(_check(cu.cuMemAlloc(size))), _check(cu.cuMemHostAlloc(size, 0))

        def swap() -> None:
            buffer.swap_out()
            if buffer.state != "pinned_host":
                raise AssertionError(f"the buffer went to {buffer.state}")
            buffer.swap_in()

        first = rig.seconds(swap)
        variants = {
            "swap": partial(rig.seconds, swap),
            "plain": partial(rig.seconds, _there_and_back, device, pinned, size),
            "pinning": partial(rig.seconds, _pin_then_copy, device, size),
        }
        times = rig.interleave(variants, self._rounds)
        fall = _fall_in_device_memory("swap_out", buffer.swap_out, size)
        if not np.array_equal(buffer.view().get(), data):
            raise AssertionError("other bytes came back than went out")

        what = f"{size_text(size)} to pinned memory and back"
        return [
            ratio(
                f"{what}: one plain copy / swap", times["plain"], times["swap"], ("at least", 0.9)
            ),
            ratio(f"{what}: pin, then copy, in {_PIECES} / swap", times["pinning"], times["swap"]),
            duration("the first such swap, whose memory is new and not yet pinned", first),
            fall,
            self._sleep(),
        ]

    def _sleep(self) -> Figure:
        with ml.region("sleeper", "gpu0") as region:
            block = ml.alloc(self._swapped, "gpu0")
        return _fall_in_device_memory("a region's sleep", region.sleep, block.size)


def _there_and_back(device: int, pinned: int, size: int) -> None:
    _check(cu.cuMemcpyDtoH(pinned, device, size))
    _check(cu.cuMemcpyHtoD(device, pinned, size))
    _check(cu.cuCtxSynchronize())


def _pin_then_copy(device: int, size: int) -> None:
    """As vLLM sleeps and wakes: new pinned memory for each allocation."""
    piece, copies = size // _PIECES, {}
    for address in range(device, device + size, piece):
        copies[address] = _check(cu.cuMemHostAlloc(piece, 0))
        _check(cu.cuMemcpyDtoH(copies[address], address, piece))
    for address, pinned in copies.items():
        _check(cu.cuMemcpyHtoD(address, pinned, piece))
        _check(cu.cuMemFreeHost(pinned))


def _fall_in_device_memory(name: str, move: Callable[[], None], size: int) -> Figure:
    free_before, _ = _check(cu.cuMemGetInfo())
    move()
    free_after, _ = _check(cu.cuMemGetInfo())
    fall = free_after - free_before
    what = f"fall in the driver's used memory when {name} returns"
    detail = f"{size_text(fall)} / {size_text(size)}"
    return Figure(what, 100 * fall / size, "%", ("at least", 95), detail)


def _check(answer: tuple[Any, ...]) -> Any:
    """A driver call's results, without its status."""
    status, *results = answer
    if status:
        raise RuntimeError(f"the driver answered {status.name}")
    return results[0] if len(results) == 1 else results
