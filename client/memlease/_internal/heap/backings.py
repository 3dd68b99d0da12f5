"""Mapping and unmapping the memory behind a heap's addresses, with one class for each kind."""

import contextlib

from memlease._internal import native, streams
from memlease._internal.lease.jobs import RetryLater
from memlease_common.devices import Kind
from memlease_common.drivers import pages
from memlease_common.drivers.cuda import Gpu, gpus


class Backing:
    """Backs a `cpu` heap with private pages, under a budget. Subclasses back the other kinds."""

    device = "cpu"
    kind = Kind.CPU
    slot = native.CPU
    policy_name: str | None = "cpu"
    release_unit = native.ReleaseUnit.PAGES
    is_budget = True
    alignment = 64
    min_growth = 256 << 10
    gpu: Gpu | None = None  # The GPU that the memory is on.
    sync_gpu: Gpu | None = None  # This GPU must finish its work before any memory is unmapped.

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []

    def gpus_with_access(self) -> list[Gpu]:
        """Return every GPU whose queued work may use this memory."""
        return self.sync_gpu.users() if self.sync_gpu else []

    def is_capturing(self) -> bool:
        return any(map(streams.is_capturing, self.gpus_with_access()))

    def track(self, reserved: list[tuple[int, int]], mapped: list[tuple[int, int]]) -> None:
        """Record ranges that native code has reserved or mapped, for `unmap_all` to free."""
        self._ranges += reserved

    def map(self, address: int, size: int, fd: int) -> None:
        pages.map_private(address, size)

    def unmap(self, address: int, size: int) -> None:
        pages.reserve(size, address)

    def explain_faults(self, message: str) -> None:
        """Make a fault at any of the heap's addresses print `message`, until `forget_faults`."""
        for address, size in () if self.gpu else self._ranges:
            native.explain_faults(address, size, message.encode())

    def forget_faults(self) -> None:
        for address, _ in self._ranges:
            native.forget_faults(address)

    def unmap_all(self) -> None:
        self.forget_faults()
        with contextlib.suppress(IndexError):
            while True:
                pages.unmap(*self._ranges.pop())


class Shared(Backing):
    device = "cpu_shared"
    kind = Kind.SHARED
    slot = native.SHARED
    policy_name = None
    release_unit = native.ReleaseUnit.SEPARATE_SEGMENTS  # A lent block must be in one segment.
    is_budget = False
    min_growth = 2 << 20  # Each segment costs the daemon a descriptor.

    def map(self, address: int, size: int, fd: int) -> None:
        pages.map_shared(fd, size, writable=True, address=address)


class Pinned(Backing):
    device = "cpu_pinned"
    kind = Kind.PINNED
    slot = native.PINNED
    policy_name = "pinned"
    release_unit = native.ReleaseUnit.SEPARATE_SEGMENTS  # A copy must lie within one registration.
    alignment = 512
    min_growth = 2 << 20

    def __init__(self, gpu: Gpu | None) -> None:
        """Pin pages through `gpu`. If `gpu` is None, the pages are not pinned."""
        super().__init__()
        self.sync_gpu = gpu
        self._pinned: set[int] = set()

    def gpus_with_access(self) -> list[Gpu]:
        return [gpu for gpu in gpus() if gpu.has_context()] if self.sync_gpu else []

    def map(self, address: int, size: int, fd: int) -> None:
        if not self.sync_gpu:
            super().map(address, size, fd)
            return
        pages.map_for_pinning(address, size)
        try:
            self.sync_gpu.pin(address, size)
        except BaseException:
            super().unmap(address, size)
            raise
        self._pinned.add(address)

    def unmap(self, address: int, size: int) -> None:
        if self.sync_gpu and address in self._pinned:
            self.sync_gpu.unpin(address)
            self._pinned.remove(address)
        super().unmap(address, size)

    def unmap_all(self) -> None:
        if self._pinned and not streams.try_synchronize(self.gpus_with_access()):
            raise RetryLater
        while self.sync_gpu and self._pinned:
            self.sync_gpu.unpin(self._pinned.pop())
        super().unmap_all()


class OnGpu(Backing):
    kind = Kind.GPU
    policy_name = "gpu"
    release_unit = native.ReleaseUnit.SEGMENTS
    is_budget = False
    alignment = 512
    gpu: Gpu

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.device, self.gpu, self.sync_gpu = gpu.name, gpu, gpu
        self.slot = native.FIRST_GPU + gpu.ordinal
        self._mapped: dict[int, int] = {}

    def track(self, reserved: list[tuple[int, int]], mapped: list[tuple[int, int]]) -> None:
        super().track(reserved, mapped)
        self._mapped.update(mapped)

    def map(self, address: int, size: int, fd: int) -> None:
        self.gpu.map_fd(address, size, fd, writable=True)
        self._mapped[address] = size

    def unmap(self, address: int, size: int) -> None:
        self.gpu.unmap(address, size)
        self._mapped.pop(address, None)

    def unmap_all(self) -> None:
        for address, size in self._mapped.items():
            self.gpu.unmap(address, size)
        for address, size in self._ranges:
            self.gpu.unreserve(address, size)
