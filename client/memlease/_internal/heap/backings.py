"""How each kind of heap puts memory behind its addresses, and takes it all down."""

import contextlib

from memlease._internal import native, streams
from memlease._internal.lease.jobs import RetryLater
from memlease_common.devices import Kind
from memlease_common.drivers import pages
from memlease_common.drivers.cuda import Gpu, gpus


class Backing:
    """That of `cpu`: the worker's own pages, under a budget. The other kinds vary it."""

    device = "cpu"
    kind = Kind.CPU
    slot = native.CPU
    policy_name: str | None = "cpu"
    shape = native.Backing.PAGES
    is_budget = True
    alignment = 64
    least_step = 256 << 10
    gpu: Gpu | None = None  # Whose memory it is.
    busy_gpu: Gpu | None = None  # Whose work must be over before any is unmapped.

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []

    def users(self) -> list[Gpu]:
        """That GPU, and any other that may have work on the memory."""
        return self.busy_gpu.users() if self.busy_gpu else []

    def is_capturing(self) -> bool:
        return any(map(streams.is_capturing, self.users()))

    def adopt(self, reserved: list[tuple[int, int]], mapped: list[tuple[int, int]]) -> None:
        """Takes over what the native core has reserved, and what it has mapped on a GPU."""
        self._ranges += reserved

    def map(self, address: int, size: int, fd: int) -> None:
        pages.map_private(address, size)

    def unmap(self, address: int, size: int) -> None:
        pages.reserve(size, address)

    def explain_faults(self, message: str) -> None:
        """Until `forget_faults`, a fault at any of its addresses first writes this to stderr."""
        for address, size in () if self.gpu else self._ranges:
            native.explain_faults(address, size, message.encode())

    def forget_faults(self) -> None:
        for address, _ in self._ranges:
            native.forget_faults(address)

    def dismantle(self) -> None:
        self.forget_faults()
        with contextlib.suppress(IndexError):
            while True:
                pages.unmap(*self._ranges.pop())


class Shared(Backing):
    device = "cpu_shared"
    kind = Kind.SHARED
    slot = native.SHARED
    policy_name = None
    shape = native.Backing.ISLANDS  # So that a block can be lent as part of one segment.
    is_budget = False
    least_step = 2 << 20  # Each segment costs the daemon a descriptor.

    def map(self, address: int, size: int, fd: int) -> None:
        pages.map_shared(fd, size, writable=True, address=address)


class Pinned(Backing):
    device = "cpu_pinned"
    kind = Kind.PINNED
    slot = native.PINNED
    policy_name = "pinned"
    shape = native.Backing.ISLANDS  # A copy must lie within one registration.
    alignment = 512
    least_step = 2 << 20

    def __init__(self, gpu: Gpu | None) -> None:
        """With no GPU the pages are plain."""
        super().__init__()
        self.busy_gpu = gpu
        self._pinned: set[int] = set()

    def users(self) -> list[Gpu]:
        return [gpu for gpu in gpus() if gpu.has_context()] if self.busy_gpu else []

    def map(self, address: int, size: int, fd: int) -> None:
        if not self.busy_gpu:
            super().map(address, size, fd)
            return
        pages.map_for_pinning(address, size)
        try:
            self.busy_gpu.pin(address, size)
        except BaseException:
            super().unmap(address, size)
            raise
        self._pinned.add(address)

    def unmap(self, address: int, size: int) -> None:
        if self.busy_gpu and address in self._pinned:
            self.busy_gpu.unpin(address)
            self._pinned.remove(address)
        super().unmap(address, size)

    def dismantle(self) -> None:
        if self._pinned and not streams.wait_for(self.users()):
            raise RetryLater
        while self.busy_gpu and self._pinned:
            self.busy_gpu.unpin(self._pinned.pop())
        super().dismantle()


class OnGpu(Backing):
    kind = Kind.GPU
    policy_name = "gpu"
    shape = native.Backing.SEGMENTS
    is_budget = False
    alignment = 512
    gpu: Gpu

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.device, self.gpu, self.busy_gpu = gpu.name, gpu, gpu
        self.slot = native.FIRST_GPU + gpu.ordinal
        self._mapped: dict[int, int] = {}

    def adopt(self, reserved: list[tuple[int, int]], mapped: list[tuple[int, int]]) -> None:
        super().adopt(reserved, mapped)
        self._mapped.update(mapped)

    def map(self, address: int, size: int, fd: int) -> None:
        self.gpu.map_fd(address, size, fd, writable=True)
        self._mapped[address] = size

    def unmap(self, address: int, size: int) -> None:
        self.gpu.unmap(address, size)
        self._mapped.pop(address, None)

    def dismantle(self) -> None:
        for address, size in self._mapped.items():
            self.gpu.unmap(address, size)
        for address, size in self._ranges:
            self.gpu.unreserve(address, size)
