"""What a GPU's heap adds: streams, and other GPUs."""

from memlease import _core
from memlease.drivers import streams
from memlease.drivers.cuda import LEGACY_STREAM, PER_THREAD_STREAM, Gpu
from memlease.heap.backings import OnGpu
from memlease.heap.block import Block
from memlease.heap.growth import Heap
from memlease.lease.session import Session


class GpuHeap(Heap):
    """A block is reused at once on the stream that it was allocated on. Another stream gets it
    only when that stream's work is done; until then the heap grows, and waits only if it must.
    """

    gpu: Gpu
    backing: OnGpu

    def __init__(self, session: Session, gpu: Gpu) -> None:
        super().__init__(session, gpu.uuid, OnGpu(gpu))
        streams.users[id(self)] = self
        for other in streams.users.alive():
            self.backing.open_to(other.gpu)
            other.backing.open_to(gpu)

    def take_for(self, like: str | None, size: object) -> Block | None:
        if like is None or self.inherited:
            return self.take(size)
        handle, owner = streams.current(self.gpu, like)
        block = self.take(size, _core.tag_of(handle))
        self.note_stream(handle, owner)
        return block

    def allocate(self, size: int, timeout: float, like: str | None) -> Block:
        handle, owner = streams.current(self.gpu, like)
        block = self.allocate_on(_core.tag_of(handle), size, timeout, collect=like == "cupy")
        self.note_stream(handle, owner)
        return block

    def note_stream(self, handle: int, owner: object) -> None:
        """For this thread's current stream. Only CuPy's come with an owner."""
        if handle > PER_THREAD_STREAM and (owner or handle not in self.known_streams):
            self.known_streams[handle] = owner
            if not owner:
                streams.note_torch_stream(self.gpu.ordinal, handle)

    def streams_to_ask(self) -> dict[int, object]:
        """By handle, with what keeps each valid. Nothing does for an `ExternalStream`, and the
        driver may crash on a handle that has been destroyed.
        """
        return streams.of_torch[self.gpu.ordinal] | {
            handle: owner
            for handle, owner in self.known_streams.copy().items()
            if owner and type(owner).__name__ != "ExternalStream"
        }

    def _take_or_wait(self, size: int, stream: int) -> Block | None:
        if (block := self.take(size, stream)) is not None:
            return block
        noted, known, clock = list(self.known_streams), self.streams_to_ask(), self.clock()
        free_bytes = self.streams()
        unknown = 0
        for tag, free in free_bytes.items():
            if tag == stream or not free or _core.FIRST_FENCE <= tag < _core.PER_THREAD:
                continue  # A fence is lowered by the hook that raised it.
            if tag != LEGACY_STREAM and tag not in known:
                unknown += free
            elif self.gpu.is_idle(tag):
                self.settle(tag, clock)
        for handle in set(noted) - free_bytes.keys():
            self.known_streams.pop(handle, None)
        # Nothing but a wait would ever bring this memory back.
        if unknown >= size and streams.quiesce(self.gpu):
            self.settle(None, clock)
        return self.take(size, stream)
