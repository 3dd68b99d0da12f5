"""Which CUDA stream the caller is on, and waiting for a GPU without breaking a graph capture."""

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


class StreamUser(Protocol):
    """A GPU heap, which knows the streams that it has allocated on."""

    gpu: Gpu

    def streams_to_ask(self) -> dict[int, object]: ...


users: Registry[StreamUser] = Registry()
# By ordinal, the streams of PyTorch's own that a heap has served. It never destroys one.
of_torch: dict[int, dict[int, None]] = collections.defaultdict(dict)

# Waits and captures exclude each other with no lock, which a fork or a signal handler could find
# held. Each side enters itself here first, and only then looks for the other.
_waits: dict[object, tuple[int, set[int]]] = {}  # Each a thread, and the ordinals that it is for.
_changes: dict[object, int] = {}  # The ordinals on which a capture is beginning or ending.
_captures: dict[tuple[int, int], object] = {}  # The frameworks' streams, by ordinal and handle.
fork.register(fork.InChild.FORGET_GPU_WAITS, _waits.clear)

_POLL_SECONDS = 0.001


def current(gpu: Gpu, like: str | None = None) -> tuple[int, object]:
    """This thread's stream in one framework or in either: its handle, and any CuPy object."""
    find = _FIND.get(like, native.stream_in_either)
    return find(gpu.ordinal)


# Each of these two gives way to the framework's own function, once that is ready for use.


def _in_cupy(ordinal: int) -> object:
    # Another thread may be half way through importing it.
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
    """For PyTorch's current stream. An external one's id is its handle, and it may be destroyed."""
    if handle > PER_THREAD_STREAM and (torch := _torch_with_cuda()):
        stream = torch.cuda.current_stream(ordinal)
        if stream.cuda_stream == handle and stream.stream_id != handle:
            of_torch[ordinal][handle] = None


def handle_of(tag: int) -> int | None:
    """None if no one handle means that stream to this thread."""
    if tag == native.tag_of(PER_THREAD_STREAM):
        return PER_THREAD_STREAM
    return tag if tag < native.PER_THREAD else None


def quiesce(gpu: Gpu) -> bool:
    """Waits for all of this process's work that may use the GPU's memory. See `wait_for`."""
    return wait_for(gpu.users())


def wait_for(gpus: list[Gpu]) -> bool:
    """Waits for all of this process's work on them, unless that would ruin a graph capture."""
    with no_capture(gpus) as clear:
        for gpu in gpus if clear else ():
            gpu.wait_for_all()
        return clear


def finish_work(gpu: Gpu) -> None:
    if not quiesce(gpu):
        raise InUseError(
            f"this has to wait for {gpu.name}, which would ruin the graph that is being captured "
            "there: do it before or after the capture"
        )


@contextlib.contextmanager
def no_capture(gpus: Iterable[Gpu]) -> Iterator[bool]:
    """False if one of them is capturing a graph. Else no capture begins there until the block ends.

    It never blocks, and it may be nested.
    """
    watch_captures()
    gpus, key, thread = list(gpus), object(), threading.get_ident()
    # A capture that is about to begin on one of these is waiting for this very thread.
    held = {each for waiter, its in _waits.copy().values() if waiter == thread for each in its}
    try:
        _waits[key] = 0, {gpu.ordinal for gpu in gpus}  # It is this thread's once it is clear.
        clear = not any(is_capturing(gpu, starting=gpu.ordinal not in held) for gpu in gpus)
        _waits[key] = thread, _waits[key][1] if clear else set()
        yield clear
    finally:
        _waits.pop(key, None)


def is_capturing(gpu: Gpu, *, starting: bool = True) -> bool:
    """The driver cannot say this of a whole context. So this looks at every blocking stream, those
    that a heap has served, and those that a framework has begun a capture on or is `starting` one.
    """
    if starting and gpu.ordinal in _changes.copy().values():
        return True
    streams: dict[int, object] = {LEGACY_STREAM: None}
    streams |= {at[1]: stream for at, stream in _captures.copy().items() if at[0] == gpu.ordinal}
    for user in users.alive():
        if user.gpu is gpu:
            streams |= user.streams_to_ask()
    if (torch := _torch_with_cuda()) and (side := torch.cuda.graph.default_capture_stream):
        streams[side.cuda_stream] = side
    return any(gpu.is_capturing(handle) for handle in streams)


def watch_captures() -> None:
    """From now on, sees the captures of the frameworks that are loaded. It is cheap to repeat."""
    for key, (begin, end, locate) in _unwatched.copy().items():
        kind = getattr(sys.modules.get(key[0]), key[1], None)
        if kind and _unwatched.pop(key, None):
            with contextlib.suppress(AttributeError, TypeError):  # A later version may differ.
                setattr(kind, end, _watched(getattr(kind, end), locate, begins=False))
                setattr(kind, begin, _watched(getattr(kind, begin), locate, begins=True))


# Of what a method is called on, this gives the ordinal, the handle and the stream, if it is CUDA's.
_Locate = Callable[[Any], tuple[int, int, object] | None]


def _watched(method: Callable[..., Any], locate: _Locate, *, begins: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def watched(self: object, *arguments: object, **keywords: object) -> Any:
        if (place := locate(self)) is None:
            return method(self, *arguments, **keywords)
        (ordinal, handle, stream), key = place, object()
        try:
            _changes[key] = ordinal
            while _another_thread_waits(ordinal):
                time.sleep(_POLL_SECONDS)
            result = method(self, *arguments, **keywords)
            if begins:
                _captures[ordinal, handle] = stream
            return result
        finally:
            if not begins:  # Its owner may now destroy the stream.
                _captures.pop((ordinal, handle), None)
            _changes.pop(key, None)

    return watched


def _another_thread_waits(ordinal: int) -> bool:
    thread = threading.get_ident()
    return any(waiter != thread and ordinal in its for waiter, its in _waits.copy().values())


def _cupy_capture(stream: Any) -> tuple[int, int, object]:
    known = stream.device_id >= 0  # A default or an external stream is the current device's.
    return stream.device_id if known else sys.modules["cupy"].cuda.Device().id, stream.ptr, stream


def _torch_capture(_graph: object) -> tuple[int, int, object] | None:
    stream = (torch := _torch_with_cuda()) and torch.cuda.current_stream()
    return (stream.device.index, stream.cuda_stream, stream) if torch else None


# By module and class: the methods that begin and end a capture.
_unwatched: dict[tuple[str, str], tuple[str, str, _Locate]] = {
    ("cupy.cuda.stream", "_BaseStream"): ("begin_capture", "end_capture", _cupy_capture),
    ("torch.cuda.graphs", "CUDAGraph"): ("capture_begin", "capture_end", _torch_capture),
    ("torch.accelerator.graphs", "Graph"): ("capture_begin", "capture_end", _torch_capture),
}


def _torch_with_cuda() -> Any:
    torch = sys.modules.get("torch")
    ready = getattr(getattr(torch, "cuda", None), "is_initialized", None)
    return torch if ready and ready() else None
