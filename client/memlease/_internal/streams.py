"""Finding the caller's CUDA stream, and synchronising a GPU without breaking a graph capture."""

import collections
import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from memlease._internal import native
from memlease_common import fork
from memlease_common.drivers.cuda import LEGACY_STREAM, PER_THREAD_STREAM, Gpu
from memlease_common.errors import InUseError
from memlease_common.registry import Registry


class _GpuHeap(Protocol):
    """The part of `heap.kinds.GpuHeap` that this module needs."""

    gpu: Gpu

    def valid_streams(self) -> dict[int, object]: ...


gpu_heaps: Registry[_GpuHeap] = Registry()
# The handles of PyTorch's own streams that a heap has served, by GPU. They are never destroyed.
torch_streams: dict[int, dict[int, None]] = collections.defaultdict(dict)

# A wait for a GPU must not overlap a capture. They use no lock, because a forked child or a signal
# handler could find it held. Each side first records itself here, and then checks for the other.
_waits: dict[object, tuple[int, set[int]]] = {}  # The thread and the GPUs of each wait.
_capture_changes: dict[object, int] = {}  # The GPUs on which a capture is beginning or ending.
_captures: dict[tuple[int, int], object] = {}  # The capturing streams, by GPU and handle.
captured_on: set[int] = set()  # The GPUs on which this process has ever captured a graph.
fork.register(fork.InChild.FORGET_GPU_WAITS, _waits.clear)

_POLL_SECONDS = 0.001


def current(gpu: Gpu, like: str | None = None) -> tuple[int, object]:
    """Return this thread's stream in the framework `like`: its handle, and any CuPy object."""
    find = _FIND.get(like, native.stream_in_either)
    return find(gpu.ordinal)


# Each of these two finders replaces itself with the framework's own function, once that is ready.


def _in_cupy(ordinal: int) -> object:
    # Another thread may be half way through importing CuPy.
    if get := getattr(getattr(sys.modules.get("cupy"), "cuda", None), "get_current_stream", None):
        _finders[0] = get
        watch_captures()
    return get and get(ordinal)


def _in_torch(ordinal: int) -> int:
    watch_captures()
    if not (torch := _torch_with_cuda()):
        return 0
    _finders[1] = getattr(torch._C, "_cuda_getCurrentRawStream", _in_torch)
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


_FIND: dict[str | None, Callable[[int], tuple[int, object]]] = {
    "cupy": native.stream_in_cupy,
    "torch": native.stream_in_torch,
}
_finders: list[Callable[[int], object]] = [_in_cupy, _in_torch]
native.find_streams_with(_finders)


def note_torch_stream(ordinal: int, handle: int) -> None:
    """Record PyTorch's current stream, unless it is external and so might be destroyed."""
    if handle > PER_THREAD_STREAM and (torch := _torch_with_cuda()):
        stream = torch.cuda.current_stream(ordinal)
        if stream.cuda_stream == handle and stream.stream_id != handle:  # Equal if external.
            torch_streams[ordinal][handle] = None


def handle_of(tag: int) -> int | None:
    """Return the handle for a stream's tag, or None if this thread has no such handle."""
    if tag == native.tag_of(PER_THREAD_STREAM):
        return PER_THREAD_STREAM
    return tag if tag < native.PER_THREAD else None


def try_synchronize(gpus: list[Gpu]) -> bool:
    """Wait for this process's work on the GPUs. Return False at once if one is capturing."""
    with blocking_captures(gpus) as blocked:
        for gpu in gpus if blocked else ():
            gpu.wait_for_all()
        return blocked


def synchronize(gpu: Gpu) -> None:
    """Wait for all of this process's work that may use the GPU's memory."""
    if not try_synchronize(gpu.users()):
        raise InUseError(
            f"this call has to wait for {gpu.name}, which would invalidate the graph that is being "
            "captured there: make the call before or after the capture"
        )


@contextlib.contextmanager
def blocking_captures(gpus: Iterable[Gpu]) -> Iterator[bool]:
    """Keep graph captures from beginning on the GPUs, or yield False if one is under way.

    It never waits, and it may be nested.
    """
    watch_captures()
    gpus, key, thread = list(gpus), object(), threading.get_ident()
    # A capture that is about to begin on one of these GPUs is already waiting for this thread.
    held = {
        each for waiter, ordinals in _waits.copy().values() if waiter == thread for each in ordinals
    }
    try:
        _waits[key] = 0, {gpu.ordinal for gpu in gpus}  # The thread is filled in after the check.
        blocked = not any(is_capturing(gpu, starting=gpu.ordinal not in held) for gpu in gpus)
        _waits[key] = thread, _waits[key][1] if blocked else set()
        yield blocked
    finally:
        _waits.pop(key, None)


def is_capturing(gpu: Gpu, *, starting: bool = True) -> bool:
    """Return whether the GPU is capturing a graph or, with `starting`, is about to.

    The driver reports this only for a stream. So this checks the legacy stream, which covers every
    blocking stream, and the streams that a heap has served or a framework has begun a capture on.
    """
    if starting and gpu.ordinal in _capture_changes.copy().values():
        return True
    streams: dict[int, object] = {LEGACY_STREAM: None}
    streams |= {at[1]: stream for at, stream in _captures.copy().items() if at[0] == gpu.ordinal}
    for heap in gpu_heaps.alive():
        if heap.gpu is gpu:
            streams |= heap.valid_streams()
    if (torch := _torch_with_cuda()) and (side := torch.cuda.graph.default_capture_stream):
        streams[side.cuda_stream] = side
    return any(gpu.is_capturing(handle) for handle in streams)


def watch_captures() -> None:
    """Wrap the capture methods of the frameworks that are loaded. It is cheap to repeat."""
    for key, (begin, end, locate) in _unwatched.copy().items():
        kind = getattr(sys.modules.get(key[0]), key[1], None)
        if kind and _unwatched.pop(key, None):
            with contextlib.suppress(AttributeError, TypeError):  # A later version may differ.
                setattr(kind, end, _wrap_capture_method(getattr(kind, end), locate, begins=False))
                setattr(
                    kind, begin, _wrap_capture_method(getattr(kind, begin), locate, begins=True)
                )


# Given a capture method's `self`, returns the GPU, the handle and the stream, or None without CUDA.
_Locate = Callable[[Any], tuple[int, int, object] | None]


def _wrap_capture_method(
    method: Callable[..., Any], locate: _Locate, *, begins: bool
) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(self: object, *arguments: object, **keywords: object) -> Any:
        if (place := locate(self)) is None:
            return method(self, *arguments, **keywords)
        (ordinal, handle, stream), key = place, object()
        try:
            _capture_changes[key] = ordinal
            captured_on.add(ordinal)
            while _another_thread_waits(ordinal):
                time.sleep(_POLL_SECONDS)
            result = method(self, *arguments, **keywords)
            if begins:
                _captures[ordinal, handle] = stream
            return result
        finally:
            if not begins:  # The program may now destroy the stream.
                _captures.pop((ordinal, handle), None)
            _capture_changes.pop(key, None)

    return wrapper


def _another_thread_waits(ordinal: int) -> bool:
    thread = threading.get_ident()
    return any(
        waiter != thread and ordinal in ordinals for waiter, ordinals in _waits.copy().values()
    )


def _cupy_capture(stream: Any) -> tuple[int, int, object]:
    known = stream.device_id >= 0  # A default or an external stream is the current device's.
    return stream.device_id if known else sys.modules["cupy"].cuda.Device().id, stream.ptr, stream


def _torch_capture(_graph: object) -> tuple[int, int, object] | None:
    stream = (torch := _torch_with_cuda()) and torch.cuda.current_stream()
    return (stream.device.index, stream.cuda_stream, stream) if torch else None


# The methods that begin and end a capture, by module and class.
_unwatched: dict[tuple[str, str], tuple[str, str, _Locate]] = {
    ("cupy.cuda.stream", "_BaseStream"): ("begin_capture", "end_capture", _cupy_capture),
    ("torch.cuda.graphs", "CUDAGraph"): ("capture_begin", "capture_end", _torch_capture),
    ("torch.accelerator.graphs", "Graph"): ("capture_begin", "capture_end", _torch_capture),
}


def _torch_with_cuda() -> Any:
    torch = sys.modules.get("torch")
    ready = getattr(getattr(torch, "cuda", None), "is_initialized", None)
    return torch if ready and ready() else None
