"""A heap's slow paths: growing from the daemon, and giving idle memory back."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

from memlease import _core, _streams
from memlease._block import Block
from memlease._cuda import LEGACY_STREAM, PER_THREAD_STREAM, Gpu
from memlease._errors import OutOfMemoryError
from memlease._session import Session
from memlease._shield import shielded
from memlease._units import MAX_SIZE, round_up
from memlease.heap.backings import Backing, OnGpu
from memlease.v1.lease_pb2 import ReleasedHold
from memlease.v1.memory_pb2 import AllocateRequest, AllocateResponse

B = TypeVar("B")

# A heap grows by at least this share of itself: few messages, and 3% of slack at the most.
_GROWTH = 32
_MAX_SPARE = 256 << 20


class Heap(_core.Heap[Block]):
    def __init__(self, session: Session, device_id: str, backing: Backing) -> None:
        device = session.devices[device_id]
        self.session, self.device_id = session, device_id
        self.device, self.gpu = backing.device, backing.gpu
        self.backing = backing
        self._capacity, self._granule = device.capacity_bytes, device.granule_bytes
        self._forks_when_mapped: dict[int, int] = {}  # Of shared host segments, by hold.
        counter = session.counter(device_id)
        super().__init__(
            backing.shape, backing.alignment, self._granule, counter, not self.gpu, Block
        )
        session.agent.watch(backing, self, backing.dismantle, backing.busy_gpu)

    def take_for(self, like: str | None, size: object) -> Block | None:
        """As `take`, on the current stream of one framework."""
        return self.take(size)

    def allocate(self, size: int, timeout: float, like: str | None) -> Block:
        return self._allocate(size, timeout, _core.IDLE)

    def trim(self, wanted: int = MAX_SIZE, around: int | None = None) -> list[ReleasedHold]:
        """Unmaps idle memory, and gives the holds on it for the caller to release."""
        backing = self.backing
        if self.inherited or self.backed_bytes - self.live_bytes < self._granule:
            return []
        if backing.busy_gpu and _streams.is_capturing(backing.busy_gpu):
            return []
        clock = self.clock()
        idle = self.take_idle(min(wanted, MAX_SIZE), around)
        # Only now, when no thread can take these bytes any more, is it known who used them last.
        if backing.busy_gpu:
            backing.busy_gpu.wait_for_all()
        self.settle(None, clock)

        holds = []
        for address, size, hold in idle:
            backing.unmap(address, size)
            self.forget(address)
            # A child that was forked meanwhile may map it still.
            forks = self.session.forks
            direct = self._forks_when_mapped.pop(hold, forks) != forks or around is not None
            part = size if backing.is_budget else 0
            holds.append(ReleasedHold(id=hold, size_bytes=part, direct=direct))
        return holds

    def return_to_system(self, address: int) -> None:
        if self.session.usable:
            shielded(lambda: self.session.release(self.trim(around=address)))

    def _allocate(self, size: int, timeout: float, stream: int) -> Block:
        if not size:
            return Block._over(self, 0, 0, not self.gpu, False)
        if size > self._capacity:
            # There is no reserving addresses for it, but the daemon should explain.
            self.session.call("Allocate", self._request(size, size, timeout=0))
        return shielded(lambda: self._find_room(size, timeout, stream))

    def _find_room(self, size: int, timeout: float, stream: int) -> Block:
        block = self._take_or_wait(size, stream)
        if block is None:
            with contextlib.suppress(OutOfMemoryError):
                block = self._grow(size, stream, None, extend=True)
        if block is None:
            self.session.release(self.session.trim(self.device_id))
            block = _core.Heap.take(self, size, stream)
        if block is None:
            block = self._grow(size, stream, timeout, extend=True)
        while block is None:  # Another thread took the free space that the growth counted on.
            block = self._grow(size, stream, timeout, extend=False)
        return block

    def _take_or_wait(self, size: int, stream: int) -> Block | None:
        return self.take(size, stream)

    def _grow(self, size: int, stream: int, timeout: float | None, *, extend: bool) -> Block | None:
        """With no timeout, it takes only what the daemon has free."""
        step = max(self.backing.least_step, min(self.backed_bytes // _GROWTH, _MAX_SPARE))
        while (claim := self.claim(size, step, stream, extend)) is None:
            self._reserve(size)
        address, needed, claimed = claim
        request = self._request(size, needed, timeout)
        request.preferred_size_bytes = claimed

        def accept(response: AllocateResponse, fds: list[int]) -> list[tuple[int, int, int]]:
            with contextlib.ExitStack() as undo:
                segments = list(_side_by_side(address, response))
                for index, (start, length, _) in enumerate(segments):
                    self.backing.map(start, length, fds[index] if fds else -1)
                    undo.callback(self.backing.unmap, start, length)
                undo.pop_all()
            return segments

        forks = self.session.forks
        try:
            segments = self.session.obtain("Allocate", request, accept)
        except BaseException:
            self.forget(address)
            raise
        if not self.gpu and not self.backing.is_budget:
            self._forks_when_mapped |= {hold: forks for _, _, hold in segments}
        return self.commit(segments, size, stream)

    def _request(self, size: int, needed: int, timeout: float | None) -> AllocateRequest:
        return AllocateRequest(
            device=self.device_id,
            size_bytes=min(needed, MAX_SIZE),
            block_size_bytes=min(size, MAX_SIZE),
            budget=self.backing.is_budget,
            only_if_free=timeout is None,
            timeout_seconds=timeout or 0,
        )

    def _reserve(self, size: int) -> None:
        """Addresses cost nothing, so take twice the capacity, unless they are limited."""
        least = round_up(size, self._granule)
        span = round_up(min(2 * self._capacity, 1 << 42), self._granule)
        while True:
            span = max(span, least)
            try:
                # The last granule stays out, so that no block spans two reservations.
                self.add_range(self.backing.reserve(span + self._granule), span)
                return
            except OutOfMemoryError:
                if span == least:
                    raise
                span = round_up(span // 8, self._granule)


def _side_by_side(address: int, response: AllocateResponse) -> Iterator[tuple[int, int, int]]:
    for segment in response.segments:
        yield address, segment.size_bytes, segment.hold_id
        address += segment.size_bytes


class GpuHeap(Heap):
    """A block is reused at once on the stream that it was allocated on. Another stream gets it
    only when that stream's work is done; until then the heap grows, and waits only if it must.
    """

    gpu: Gpu

    def __init__(self, session: Session, gpu: Gpu) -> None:
        super().__init__(session, gpu.uuid, OnGpu(gpu))
        self.known_streams: dict[int, object] = {}
        _streams.users[id(self)] = self

    def take(self, size: object, stream: int = 0, /) -> Block | None:
        return self.take_for(None, size)

    def take_for(self, like: str | None, size: object) -> Block | None:
        if self.inherited:
            return None
        handle, owner = _streams.current(self.gpu, like)
        return self._note(super().take(size, _streams.tag_of(handle)), handle, owner)

    def allocate(self, size: int, timeout: float, like: str | None) -> Block:
        handle, owner = _streams.current(self.gpu, like)
        return self._note(self._allocate(size, timeout, _streams.tag_of(handle)), handle, owner)

    def _note(self, block: B, handle: int, owner: object) -> B:
        if handle > PER_THREAD_STREAM:
            self.known_streams[handle] = owner
        return block

    def _take_or_wait(self, size: int, stream: int) -> Block | None:
        if (block := super().take(size, stream)) is not None:
            return block
        known, clock = self.known_streams.copy(), self.clock()
        free_bytes = self.streams()
        unknown = 0
        for tag, free in free_bytes.items():
            if tag != LEGACY_STREAM and tag not in known:
                unknown += free if tag != stream else 0
            elif free and tag != stream and self.gpu.is_idle(tag):
                self.settle(tag, clock)
        for handle in known.keys() - free_bytes.keys():
            self.known_streams.pop(handle, None)
        # Nothing but a wait would ever bring this memory back.
        if unknown >= size and _streams.quiesce(self.gpu):
            self.settle(None, clock)
        return super().take(size, stream)
