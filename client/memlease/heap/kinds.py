"""Making the right heap for each kind of memory."""

from memlease.common.devices import HOST, Kind
from memlease.drivers import cuda
from memlease.drivers.cuda import Gpu
from memlease.heap import backings
from memlease.heap.gpu import GpuHeap
from memlease.heap.growth import Heap
from memlease.heap.reuse import PinnedHeap
from memlease.lease.session import Session


def new_heap(session: Session, kind: Kind, gpu: Gpu | None) -> Heap:
    if gpu:
        return GpuHeap(session, gpu)
    if kind is Kind.PINNED:
        # A context costs 500 MiB, so only the GPU that the thread is on gets one for this.
        gpu = cuda.current_gpu()
        return PinnedHeap(session, gpu) if gpu else Heap(session, HOST, backings.Pinned(None))
    return Heap(session, HOST, backings.Shared() if kind is Kind.SHARED else backings.Backing())
