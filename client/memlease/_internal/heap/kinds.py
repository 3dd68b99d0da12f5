"""The heaps whose memory a GPU can use, and `new_heap`, which chooses the class for a device."""

from memlease._internal import native, streams
from memlease._internal.heap.backings import Backing, OnGpu, Pinned, Shared
from memlease._internal.heap.block import Block
from memlease._internal.heap.growth import Heap
from memlease._internal.lease.session import Session
from memlease_common.devices import HOST, Kind
from memlease_common.drivers import cuda
from memlease_common.drivers.cuda import PER_THREAD_STREAM, Gpu
from memlease_common.errors import OutOfMemoryError


def new_heap(session: Session, kind: Kind, gpu: Gpu | None) -> Heap:
    if gpu:
        return GpuHeap(session, gpu)
    if kind is Kind.PINNED:
        # A CUDA context costs 500 MiB, so only the thread's current GPU pins the memory.
        gpu = cuda.current_gpu()
        return PinnedHeap(session, gpu) if gpu else Heap(session, HOST, Pinned(None))
    return Heap(session, HOST, Shared() if kind is Kind.SHARED else Backing())


class StreamOrderedHeap(Heap):
    """A heap that reuses a block on another stream only after synchronising the whole device.

    It is not enough that the block's own stream is idle, because a program may order that stream
    after the block's other users at any time before it allocates there again.

    Synchronising stalls the caller, so the heap prefers to grow. It synchronises once the device is
    full, or its size has reached both `min_growth_limit` and `peak_factor` times its peak use.
    """

    min_growth_limit: int
    peak_factor: int
    _peak = 0

    def _reuse(self, size: int, stream: int) -> Block | None:
        block = self.take(size, stream)
        if block is None and self._should_synchronize(size):
            block = self._synchronize_and_take(size, stream)
        return block

    def _should_synchronize(self, size: int) -> bool:
        self._peak = max(self._peak, self.live_bytes + self.footprint(size))
        grown = self.backed_bytes - self._reservation
        return grown >= max(self.min_growth_limit, self.peak_factor * self._peak)

    def _grow_from_free_memory(self, size: int, stream: int) -> Block | None:
        try:
            return super()._grow_from_free_memory(size, stream)
        except OutOfMemoryError:
            return self._synchronize_and_take(size, stream)

    def _synchronize_and_take(self, size: int, stream: int) -> Block | None:
        clock = self.clock()
        may_help = any(free and tag != stream for tag, free in self.streams().items())
        may_fit = self.backed_bytes - self.live_bytes >= size
        if may_help and may_fit and streams.try_synchronize(self.backing.gpus_with_access()):
            self.mark_idle(None, clock)
        return self.take(size, stream)


class PinnedHeap(StreamOrderedHeap):
    """A heap of pinned memory. Once a block's address has been read, any stream may be using it."""

    min_growth_limit = 16 << 20
    peak_factor = 4

    def __init__(self, session: Session, gpu: Gpu) -> None:
        super().__init__(session, HOST, Pinned(gpu))
        native.expect_copies(self)
        streams.watch_captures()


class GpuHeap(StreamOrderedHeap):
    """A heap of GPU memory. A freed block is reusable at once on the stream that allocated it."""

    gpu: Gpu
    backing: OnGpu
    min_growth_limit = 256 << 20
    peak_factor = 8

    def __init__(self, session: Session, gpu: Gpu) -> None:
        super().__init__(session, gpu.uuid, OnGpu(gpu))
        streams.gpu_heaps[id(self)] = self
        streams.watch_captures()

    def take_on_current_stream(self, like: str | None, size: object) -> Block | None:
        if like is None or self.inherited:
            return self.take(size)
        handle, owner = streams.current(self.gpu, like)
        block = self.take(size, native.tag_of(handle))
        self.note_stream(handle, owner)
        return block

    def allocate(self, size: int, timeout: float, like: str | None) -> Block:
        handle, owner = streams.current(self.gpu, like)
        block = self.allocate_on_stream(
            native.tag_of(handle), size, timeout, collect=like == "cupy"
        )
        self.note_stream(handle, owner)
        return block

    def note_stream(self, handle: int, owner: object) -> None:
        """Record this thread's current stream. `owner` is CuPy's stream object, or else None."""
        if handle > PER_THREAD_STREAM and (owner or handle not in self.known_streams):
            self.known_streams[handle] = owner
            if not owner:
                streams.note_torch_stream(self.gpu.ordinal, handle)

    def valid_streams(self) -> dict[int, object]:
        """Return the handles that are known to be valid, each with the object that keeps it so.

        An `ExternalStream` is left out: it may have been destroyed, which would crash the driver.
        """
        return streams.torch_streams[self.gpu.ordinal] | {
            handle: owner
            for handle, owner in self.known_streams.copy().items()
            if owner and type(owner).__name__ != "ExternalStream"
        }

    def _should_synchronize(self, size: int) -> bool:
        noted, free_bytes = list(self.known_streams), self.streams()
        for handle in set(noted) - free_bytes.keys():  # Forget streams that have no chunk.
            self.known_streams.pop(handle, None)
        # No stream can reuse a block that several have used, so growing would not help.
        return super()._should_synchronize(size) or free_bytes.get(native.MANY, 0) >= size
