"""Which CUDA stream the caller is on, and waiting for a GPU without breaking a graph capture."""

import collections
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from memlease import _core
from memlease._core import tag_of
from memlease.common.errors import InUseError
from memlease.common.registry import Registry
from memlease.drivers.cuda import LEGACY_STREAM, PER_THREAD_STREAM, Gpu

if TYPE_CHECKING:
    from memlease.heap.gpu import GpuHeap

users: "Registry[GpuHeap]" = Registry()
# By ordinal, the streams of PyTorch's own that a heap has served. It never destroys one.
of_torch: dict[int, dict[int, None]] = collections.defaultdict(dict)


def current(gpu: Gpu, like: str | None = None) -> tuple[int, object]:
    """This thread's stream in one framework or in either: its handle, and any CuPy object."""
    find = _FIND.get(like, _core.stream_in_either)
    return find(gpu.ordinal)


# Each of these two gives way to the framework's own function, once that is ready for use.


def _in_cupy(ordinal: int) -> object:
    # Another thread may be half way through importing it.
    if get := getattr(getattr(sys.modules.get("cupy"), "cuda", None), "get_current_stream", None):
        _finders[0] = get
    return get and get(ordinal)


def _in_torch(ordinal: int) -> int:
    if not (torch := _torch_with_cuda()):
        return 0
    _finders[1] = getattr(torch._C, "_cuda_getCurrentRawStream", _in_torch)
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


_FIND: dict[str | None, Callable[[int], tuple[int, object]]] = {
    "cupy": _core.stream_in_cupy,
    "torch": _core.stream_in_torch,
}
_finders: list[Callable[[int], object]] = [_in_cupy, _in_torch]
_core.find_streams_with(_finders)


def note_torch_stream(ordinal: int, handle: int) -> None:
    """For PyTorch's current stream. An external one's id is its handle, and it may be destroyed."""
    if handle > PER_THREAD_STREAM and (torch := _torch_with_cuda()):
        stream = torch.cuda.current_stream(ordinal)
        if stream.cuda_stream == handle and stream.stream_id != handle:
            of_torch[ordinal][handle] = None


def handle_of(tag: int) -> int | None:
    """None if no one handle means that stream to this thread."""
    if tag == tag_of(PER_THREAD_STREAM):
        return PER_THREAD_STREAM
    return tag if tag < _core.FIRST_FENCE else None


def quiesce(gpu: Gpu) -> bool:
    """Waits for all of this process's work on the GPU, unless that would ruin a graph capture."""
    if is_capturing(gpu):
        return False
    gpu.wait_for_all()
    return True


def finish_work(gpu: Gpu) -> None:
    if not quiesce(gpu):
        raise InUseError(
            f"this has to wait for {gpu.name}, which would ruin the graph that is being captured "
            "there: do it before or after the capture"
        )


def is_capturing(gpu: Gpu) -> bool:
    """The driver cannot say this of a whole context. So this looks at every blocking stream,
    those that a heap has served, and the one that PyTorch captures on.
    """
    if _core.torch_is_capturing(gpu.ordinal):
        return True
    streams: dict[int, object] = {LEGACY_STREAM: None}
    for user in users.alive():
        if user.gpu is gpu:
            streams |= user.streams_to_ask()
    if (torch := _torch_with_cuda()) and (side := torch.cuda.graph.default_capture_stream):
        streams[side.cuda_stream] = side
    return any(gpu.is_capturing(handle) for handle in streams)


def _torch_with_cuda() -> Any:
    torch = sys.modules.get("torch")
    ready = getattr(getattr(torch, "cuda", None), "is_initialized", None)
    return torch if ready and ready() else None
