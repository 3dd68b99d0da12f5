"""Which CUDA stream the caller is on, and waiting for a GPU without breaking a graph capture."""

import sys
import threading
from typing import Any, Protocol

from memlease._cuda import LEGACY_STREAM, PER_THREAD_STREAM, Gpu
from memlease._errors import InUseError
from memlease._registry import Registry

# A tag is a stream's handle, or one of these two, which cannot be asked whether they are idle.
MANY = 2**64 - 1  # Memory that several streams have used.
_PER_THREAD = 2**63


class StreamUser(Protocol):
    gpu: Gpu
    known_streams: dict[int, object]  # By handle. The objects keep the handles valid.


users: Registry[StreamUser] = Registry()


def current(gpu: Gpu, like: str | None = None) -> tuple[int, object]:
    """The handle of this thread's stream, and its object, in the frameworks that are loaded."""
    cupy = sys.modules.get("cupy") if like != "torch" else None
    # Another thread may be half way through importing it.
    if cupy and (get := getattr(getattr(cupy, "cuda", None), "get_current_stream", None)):
        stream = get(gpu.ordinal)
        if stream.ptr:
            return stream.ptr, stream
    torch = _torch_with_cuda() if like != "cupy" else None
    if torch:
        stream = torch.cuda.current_stream(gpu.ordinal)
        if stream.cuda_stream:
            return stream.cuda_stream, stream
    return LEGACY_STREAM, None


def tag_of(handle: int) -> int:
    return _PER_THREAD + threading.get_native_id() if handle == PER_THREAD_STREAM else handle


def handle_of(tag: int) -> int | None:
    """None if no one handle means that stream to this thread."""
    if tag == tag_of(PER_THREAD_STREAM):
        return PER_THREAD_STREAM
    return tag if tag < _PER_THREAD else None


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
    streams: dict[int, object] = {LEGACY_STREAM: None}
    for user in users.alive():
        if user.gpu is gpu:
            streams |= user.known_streams
    if (torch := _torch_with_cuda()) and (side := torch.cuda.graph.default_capture_stream):
        streams[side.cuda_stream] = side
    return any(gpu.is_capturing(handle) for handle in streams)


def _torch_with_cuda() -> Any:
    torch = sys.modules.get("torch")
    ready = getattr(getattr(torch, "cuda", None), "is_initialized", None)
    return torch if ready and ready() else None
