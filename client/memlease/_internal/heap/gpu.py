"""What a GPU's heap adds: streams."""

from memlease._internal import native, streams
from memlease._internal.heap.backings import OnGpu
from memlease._internal.heap.block import Block
from memlease._internal.heap.reuse import WaitingHeap
from memlease._internal.lease.session import Session
from memlease_common.drivers.cuda import PER_THREAD_STREAM, Gpu


class GpuHeap(WaitingHeap):
    """A block is reused at once on the stream that it was allocated on."""

    gpu: Gpu
    backing: OnGpu
    least_limit = 256 << 20
    peak_factor = 8

    def __init__(self, session: Session, gpu: Gpu) -> None:
        super().__init__(session, gpu.uuid, OnGpu(gpu))
        streams.users[id(self)] = self
        streams.watch_captures()

    def take_for(self, like: str | None, size: object) -> Block | None:
        if like is None or self.inherited:
            return self.take(size)
        handle, owner = streams.current(self.gpu, like)
        block = self.take(size, native.tag_of(handle))
        self.note_stream(handle, owner)
        return block

    def allocate(self, size: int, timeout: float, like: str | None) -> Block:
        handle, owner = streams.current(self.gpu, like)
        block = self.allocate_on(native.tag_of(handle), size, timeout, collect=like == "cupy")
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

    def _should_wait(self, size: int) -> bool:
        noted, free_bytes = list(self.known_streams), self.streams()
        for handle in set(noted) - free_bytes.keys():  # Let go of the streams that have no chunk.
            self.known_streams.pop(handle, None)
        # No stream can reuse a block that several have used, so growing would not help.
        return super()._should_wait(size) or free_bytes.get(native.MANY, 0) >= size
