"""Making room on the host: swapping a buffer to disk, and taking back an idle heap."""

import contextlib
import errno
import fcntl
import mmap
import os
import re
import statistics
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import memlease as ml
import rig
from figures import Figure, Findings, GiB, KiB, MiB, ratio, size_text, time_text
from memlease_common.drivers import pages
from remote import Remote

_CHUNK = 8 * MiB


def run(quick: bool) -> Findings:
    size, heap, rounds = (16 * MiB, 16 * MiB, 1) if quick else (GiB, 256 * MiB, 5)
    data = random_pages(size)
    with rig.daemon(cpu_capacity=2 * size) as daemon, ml.connect(daemon.address):
        buffer = ml.put("swapped", memoryview(data))
        figures = [
            *_against_a_file(buffer, PlainFile(daemon.swap_dir / "plain", data), rounds),
            _others_meanwhile(buffer, daemon.address),
            _fall_in_shared_memory(buffer),
            _fall_in_resident_memory(size),
        ]
        if not np.array_equal(buffer.view(), np.frombuffer(data, np.uint8)):
            raise AssertionError("other bytes came back than went out")
    figures.append(_take_back(heap, 3 * rounds))
    note = (
        "The plain file is in the swap directory and bypasses the page cache, as swap files do. "
        "It has no checksum, and its memory is neither given up nor found anew."
    )
    return Findings("make room on the host", figures, note)


def random_pages(size: int) -> mmap.mmap:
    """Aligned, for direct I/O, and random, so that no disk can compress them."""
    data, generator = mmap.mmap(-1, size), np.random.default_rng(0)
    for _ in range(size // _CHUNK):
        data.write(generator.bytes(_CHUNK))
    return data


def _against_a_file(buffer: ml.Buffer, file: "PlainFile", rounds: int) -> Iterator[Figure]:
    def swap_out() -> float:
        _open_for_writing(buffer)
        return rig.seconds(buffer.swap_out)

    steps = {"in": buffer.swap_in, "write": file.write, "read": file.read}
    variants = {"out": swap_out} | {key: partial(rig.seconds, step) for key, step in steps.items()}
    times = rig.interleave(variants | {"remove": partial(rig.seconds, file.path.unlink)}, rounds)
    ours, theirs = times["out"] + times["in"], times["write"] + times["read"]
    what = f"{size_text(buffer.size)} to disk and back: plain write and read / swap"
    yield ratio(what, theirs, ours, ("at least", 0.8))
    yield ratio("plain write / swap_out", times["write"], times["out"])
    yield ratio("plain read / swap_in", times["read"], times["in"])


def _open_for_writing(buffer: ml.Buffer) -> None:
    """The daemon would not write an unchanged buffer to disk again."""
    ml.get(buffer.name, writable=True)


class PlainFile:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path = path
        self._chunks = [memoryview(data)[at : at + _CHUNK] for at in range(0, len(data), _CHUNK)]

    def write(self) -> None:
        with self._open(os.O_WRONLY | os.O_CREAT) as fd:
            os.posix_fallocate(fd, 0, len(self._chunks) * _CHUNK)
            if sum(os.write(fd, chunk) for chunk in self._chunks) < len(self._chunks) * _CHUNK:
                raise OSError(f"{self.path} was written only in part")

    def read(self) -> None:
        with self._open(os.O_RDONLY) as fd:
            for chunk in self._chunks:
                os.readv(fd, [chunk])

    @contextlib.contextmanager
    def _open(self, flags: int) -> Iterator[int]:
        fd = os.open(self.path, flags, 0o600)
        try:
            direct = _go_direct(fd)
            yield fd
            if not direct:  # The daemon then does the same.
                os.fdatasync(fd)
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(fd)


def _go_direct(fd: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def _others_meanwhile(buffer: ml.Buffer, address: Path) -> Figure:
    with Remote(Bystander, address) as bystander:
        _open_for_writing(buffer)
        bystander.start()
        buffer.swap_out()
        buffer.swap_in()
        waits = bystander.stop()
    what = "another client's get during the swap, 99th percentile"
    median, worst = time_text(statistics.median(waits)), time_text(max(waits))
    detail = f"{len(waits):,} calls, median {median}, worst {worst}"
    return Figure(what, float(np.percentile(waits, 99)) * 1e3, "ms", ("under", 10), detail)


class Bystander:
    """A client that calls the daemon every millisecond."""

    def __init__(self, address: Path) -> None:
        ml.connect(address)
        ml.put("small", np.zeros(KiB, np.uint8), persistent=False)
        ml.get("small")
        self._waits: list[float] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._ask, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> list[float]:
        if not self._thread.is_alive():
            raise AssertionError("a call failed during the swap")
        self._done.set()
        self._thread.join()
        return self._waits

    def _ask(self) -> None:
        while not self._done.is_set():
            self._waits.append(rig.seconds(ml.get, "small"))
            time.sleep(0.001)


def _fall_in_shared_memory(buffer: ml.Buffer) -> Figure:
    before = _kernel_figure("/proc/meminfo", "Shmem")
    buffer.swap_out()
    fall = before - _kernel_figure("/proc/meminfo", "Shmem")
    what = "fall in Shmem of /proc/meminfo when swap_out returns"
    detail = f"{size_text(fall)} / {size_text(buffer.size)}"
    return Figure(what, 100 * fall / buffer.size, "%", ("at least", 95), detail)


def _fall_in_resident_memory(size: int) -> Figure:
    with ml.region("sleeper", "cpu") as region:
        array = ml.zeros(size, np.uint8, "cpu")
    before = _kernel_figure("/proc/self/status", "VmRSS")
    region.sleep()
    fall = before - _kernel_figure("/proc/self/status", "VmRSS")
    what = "fall in the worker's resident memory when a region's sleep returns"
    detail = f"{size_text(fall)} / {size_text(array.nbytes)}"
    return Figure(what, 100 * fall / size, "%", ("at least", 95), detail)


def _kernel_figure(file: str, key: str) -> int:
    (size,) = re.findall(rf"^{key}:\s+(\d+) kB", Path(file).read_text(), re.MULTILINE)
    return int(size) * KiB


def _take_back(size: int, rounds: int) -> Figure:
    """The host has room for one heap, so an allocation here must wait for the other worker's."""
    with (
        rig.daemon(cpu_capacity=size) as daemon,
        ml.connect(daemon.address),
        Remote(Hoarder, daemon.address) as hoarder,
    ):

        def allocation() -> float:
            ml.release_all()
            hoarder.use_and_free(size)
            return rig.seconds(ml.alloc, size, "cpu")

        times = rig.interleave({"ours": allocation, "kernel": partial(_unmapping, size)}, rounds)
    what = f"taking back an idle heap of {size_text(size)}, less the kernel's time to free it"
    detail = f"{time_text(times['ours'])} - {time_text(times['kernel'])}"
    return Figure(what, (times["ours"] - times["kernel"]) * 1e3, "ms", ("under", 5), detail)


class Hoarder:
    def __init__(self, address: Path) -> None:
        ml.connect(address)

    def use_and_free(self, size: int) -> None:
        ml.empty(size, np.uint8, "cpu")[:: rig.PAGE] = 1


def _unmapping(size: int) -> float:
    # Mapped as a heap is, since huge pages are freed much sooner than small ones.
    address = pages.reserve(size)
    pages.map_private(address, size)
    np.frombuffer(pages.window(address, size), np.uint8)[:: rig.PAGE] = 1
    return rig.seconds(pages.unmap, address, size)
