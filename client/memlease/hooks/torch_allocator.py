"""Putting the heaps in place of PyTorch's CUDA allocator.

Its pluggable allocator leaves much undone, and the rest takes private names. Every one is looked
up before anything is changed.
"""

import contextlib
import ctypes
import functools
from pathlib import Path
from typing import NoReturn

import torch

from memlease import _core, _default
from memlease.common.errors import DaemonUnavailableError, Error, InUseError
from memlease.common.shield import shielded
from memlease.drivers import streams
from memlease.hooks import serving, torch_statistics
from memlease.lease.session import Session

_CLASS = "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
_STRING = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_SYMBOLS = {
    "construct_error": ("c10", f"_ZN3c105ErrorC1ENS_14SourceLocationE{_STRING}"),
    "out_of_memory": ("c10", "_ZTIN3c1016OutOfMemoryErrorE"),
    "allocator": ("c10_cuda", "_ZN3c104cuda20CUDACachingAllocator9allocatorE"),
    "methods": ("torch_cuda", f"_ZTVN{_CLASS}E"),
    "cache_info": ("torch_cuda", f"_ZN{_CLASS}9cacheInfoEaPm"),
    "copy": ("torch_cuda", f"_ZN{_CLASS}11memcpyAsyncEPviPKvimP11CUstream_stb"),
}
_SETTERS = {
    "set_reset_fn": "empty_cache",
    "set_record_stream_fn": "record_stream",
    "set_begin_allocate_to_pool": "begin_capture",
    "set_end_allocate_to_pool_fn": "end_capture",
    "set_release_pool": "release_pool",
}
_PRIVATE_NAMES = [
    "_C._cuda_customAllocator",
    "_C._cuda_changeCurrentAllocator",
    *(f"_C.{name}" for name in torch_statistics.FOR_CUDA),
    "UntypedStorage._share_cuda_",
    "UntypedStorage._new_shared_cuda",
]
_TABLE_WORDS = 128  # More than its table of virtual methods has.
_TABLE_HEAD = 2  # The words before the first method.

_installed = False


def install() -> None:
    """From now on every thread's CUDA tensors come from the heaps. It cannot be undone.

    Call it before PyTorch first uses CUDA. A PyTorch that is built without CUDA is left alone.
    """
    global _installed
    if _installed or not torch.version.cuda:
        return
    if torch.cuda.is_initialized():
        raise InUseError(
            "PyTorch is using CUDA already, so its allocator cannot be replaced: call "
            "memlease.torch.install() first, or start the program with `memlease run`"
        )
    for path in _PRIVATE_NAMES:
        try:
            functools.reduce(getattr, path.split("."), torch)
        except AttributeError:
            _unsupported(f"torch.{path}")
    found = {key: _symbol(*where) for key, where in _SYMBOLS.items()}
    table = (ctypes.c_size_t * _TABLE_WORDS).from_address(found["methods"])[:]
    if found["cache_info"] not in table or found["copy"] not in table:
        _unsupported("virtual cacheInfo and memcpyAsync")

    ours = _core.prepare_torch(
        _serve, _empty_cache, _room, found["construct_error"], found["out_of_memory"], found["copy"]
    )
    allocator = torch._C._cuda_customAllocator(ours["allocate"], ours["free"])
    for setter, function in _SETTERS.items():
        if not hasattr(allocator, setter):
            _unsupported(f"{type(allocator).__name__}.{setter}")
        getattr(allocator, setter)(ours[function])
    torch._C._cuda_changeCurrentAllocator(allocator)
    _installed = True
    # No setter reaches these two. Without the first, cudnn.benchmark fails every convolution.
    for method in "cache_info", "copy":
        table[table.index(found[method])] = ours[method]
    _set_methods(ctypes.c_size_t.from_address(found["allocator"]).value, table)
    torch_statistics.install()
    torch.UntypedStorage._share_cuda_ = _refuse_to_send
    torch.UntypedStorage._new_shared_cuda = _refuse_to_send


def _unsupported(what: str) -> NoReturn:
    raise Error(
        f"PyTorch {torch.__version__} has no {what}, which memlease needs to replace its "
        "allocator. Nothing was changed. Use PyTorch 2.14, or make tensors with "
        "memlease.empty(..., like='torch')"
    )


def _symbol(library: str, name: str) -> int:
    try:
        loaded = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / f"lib{library}.so"))
        return ctypes.addressof(ctypes.c_char.in_dll(loaded, name))
    except (OSError, ValueError):
        _unsupported(f"{name} in lib{library}.so")


def _set_methods(instance: int, table: list[int]) -> None:
    """Gives one C++ object a table of its own, which has to outlast the interpreter."""
    words = (ctypes.c_size_t * len(table))(*table)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(words))
    first_method = ctypes.addressof(words) + _TABLE_HEAD * ctypes.sizeof(ctypes.c_size_t)
    ctypes.c_size_t.from_address(instance).value = first_method


def _serve(slot: int, size: int, handle: int) -> object:
    ordinal = slot - _core.FIRST_GPU
    try:
        block = serving.serve(slot, size, handle)
    except Error as error:
        torch_statistics.count_failure(ordinal, error)
        return serving.failure(error)
    streams.note_torch_stream(ordinal, handle)
    return block


def _empty_cache(_: int) -> None:
    def give_back(session: Session) -> None:
        for gpu in {heap.device_id for heap in list(session.heaps.values()) if heap.gpu}:
            session.release(session.trim(gpu))

    # cuDNN calls this too, and a daemon that is away must not fail a convolution.
    with contextlib.suppress(DaemonUnavailableError):
        if (client := _default.connected()) and client._connection.current_session().usable:
            shielded(functools.partial(give_back, client._connection.current_session()))


def _room(slot: int) -> int:
    """The largest workspace for cuDNN to try. If that is refused, it tries smaller ones."""
    try:
        heap = serving.heap_for(slot)
        return heap.status()[1] + heap.backed_bytes - heap.live_bytes
    except Error:
        return 0


def _refuse_to_send(*_: object) -> NoReturn:
    raise RuntimeError(
        "torch.multiprocessing cannot pass CUDA tensors where memlease is the allocator: share "
        "one with ml.put(name, tensor) and ml.get(name), or send tensor.cpu()"
    )
