"""Making the right heap for each kind of memory."""

from memlease._internal.heap import backings
from memlease._internal.heap.gpu import GpuHeap
from memlease._internal.heap.growth import Heap
from memlease._internal.heap.reuse import PinnedHeap
from memlease._internal.lease.session import Session
from memlease_common.devices import HOST, Kind
from memlease_common.drivers import cuda
from memlease_common.drivers.cuda import Gpu


def new_heap(session: Session, kind: Kind, gpu: Gpu | None) -> Heap:
    if gpu:
        return GpuHeap(session, gpu)
    if kind is Kind.PINNED:
        # A context costs 500 MiB, so only the GPU that the thread is on gets one for this.
        gpu = cuda.current_gpu()
        return PinnedHeap(session, gpu) if gpu else Heap(session, HOST, backings.Pinned(None))
    return Heap(session, HOST, backings.Shared() if kind is Kind.SHARED else backings.Backing())
