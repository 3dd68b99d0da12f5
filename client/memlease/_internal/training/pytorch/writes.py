"""Detecting the writes to PyTorch's storages that bypass the dispatcher.

A storage is exposed once code outside the dispatcher has its address. Two mechanisms detect that.
The first works after the event: a watched storage is marked copy-on-write, and PyTorch clears the
mark when any code, even C++, takes a writable address. The storage's recipe is then discarded.

That is too late for a recipe's input, which must be copied before it changes. So while a step is
open, the Python methods that return an address or resize a storage are wrapped to give notice.
"""

import contextlib
import enum
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch

from memlease._internal.training.pytorch.tensors import (
    as_bytes,
    has_storage,
    next_node_number,
    no_dispatch,
)

_Tensor, _Storage = torch.Tensor, torch.UntypedStorage
_is_marked = torch._C._is_cow_tensor
_clear_mark = torch._C.StorageBase.data_ptr
_resize = torch._C.StorageBase.resize_
_DATA = torch._C.TensorBase.data
# These attributes are set on a storage's Python object, which lives as long as the storage.
_STATE, _MUST_STAY = "_memlease_state", "_memlease_must_stay"
_HAD_ARRAY, _KERNEL_NODE = "_memlease_had_array", "_memlease_kernel_node"
_TRUSTED_PACKAGES = "torch", "triton"  # These never keep the result of `data_ptr`.


class _State(enum.Enum):
    WATCHED = enum.auto()
    TRUSTED = enum.auto()  # The storage could not be marked, and is assumed to be unchanged.
    EXPOSED = enum.auto()


def watch(storage: Any, tensor: Any = None) -> None:
    """Mark a storage whose address no other code has. Passing a `tensor` over it saves time."""
    state = _State.TRUSTED
    if _listeners:  # PyTorch fails on a marked storage that is resized without the wrapper.
        try:
            with no_dispatch(), torch._C._AutoDispatchBelowAutograd():
                torch._lazy_clone(as_bytes(storage) if tensor is None else tensor)
            state = _State.WATCHED
        except RuntimeError:  # PyTorch cannot mark the memory of this storage's allocator.
            pass
    setattr(storage, _STATE, state)


def watch_again(tensors: Iterable[Any]) -> None:
    """Restore the marks after a call that only read the tensors, as some kernels clear them."""
    for tensor in tensors:
        if not _is_marked(tensor):
            storage = tensor.untyped_storage()
            if vars(storage).get(_STATE) is _State.WATCHED:
                watch(storage, tensor)


def unwatch(storage: Any) -> None:
    if vars(storage).get(_STATE) is _State.WATCHED:
        if is_exposed(storage):
            setattr(storage, _STATE, _State.EXPOSED)
        else:
            delattr(storage, _STATE)
            _clear_mark(storage)


def is_exposed(storage: Any, tensor: Any = None) -> bool:
    """Return whether code outside the dispatcher may have the storage's address."""
    state = vars(storage).get(_STATE)
    if state is _State.WATCHED:
        return not _is_marked(as_bytes(storage) if tensor is None else tensor)
    # A storage that shares its memory with NumPy is not resizable.
    return state is _State.EXPOSED or (state is None and not storage.resizable())


def must_stay(storage: Any) -> bool:
    """Return whether the program may have kept a raw pointer, which forbids eviction."""
    return _MUST_STAY in vars(storage)


def pin(storage: Any) -> None:
    setattr(storage, _MUST_STAY, True)


def had_array(storage: Any) -> bool:
    """Return whether the storage has been exported to NumPy, CuPy or DLPack."""
    return _HAD_ARRAY in vars(storage)


def _note_array(storage: Any) -> None:
    setattr(storage, _HAD_ARRAY, True)


def went_to_kernel(storage: Any) -> bool:
    """Return whether Triton or a custom operator has had it since the last autograd node began."""
    return bool(vars(storage).get(_KERNEL_NODE) == next_node_number())


def note_kernel(storage: Any) -> None:
    setattr(storage, _KERNEL_NODE, next_node_number())


class OriginalRef(weakref.ref[Any]):
    """Refers weakly to a saved tensor, and strongly once its `data` may have been reassigned."""

    reassigned: Any = None


class Listener(Protocol):
    def will_expose(self, storage: Any) -> None: ...

    def resizing(self, storage: Any, size: int) -> contextlib.AbstractContextManager[None]: ...


_listeners: tuple[Listener, ...] = ()
_listeners_lock = threading.Lock()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tell the listener whenever any thread exposes or resizes a storage."""
    global _listeners
    try:
        with _listeners_lock:
            _listeners += (listener,)
            for (owner, name), wrapper in _WRAPPERS.items():
                setattr(owner, name, wrapper)
        yield
    finally:
        with _listeners_lock:
            _listeners = tuple(each for each in _listeners if each is not listener)
            for (owner, name), original in () if _listeners else _ORIGINALS.items():
                setattr(owner, name, original)


def expose(tensor: Any, note: Callable[[Any], None] = note_kernel) -> None:
    """Give notice that code outside the dispatcher is about to get the tensor's address."""
    with torch._C.DisableTorchFunctionSubclass():
        if not has_storage(tensor) or torch._C._dispatch_keys(tensor).has(_PYTHON):
            return
        _expose_storage(tensor.untyped_storage(), note)


def _expose_storage(storage: Any, note: Callable[[Any], None]) -> None:
    for listener in _listeners:
        listener.will_expose(storage)
    unwatch(storage)
    setattr(storage, _STATE, _State.EXPOSED)
    note(storage)


def _exposing(method: Callable[..., Any], announce: Callable[..., None]) -> Callable[..., Any]:
    """Wrap a method that returns an address, so that it calls `announce` first."""
    is_raw = method.__name__.endswith("data_ptr")

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        while caller.f_code.co_name.endswith("data_ptr") and caller.f_back:  # A typed storage's.
            caller = caller.f_back
        if not is_raw or caller.f_code.co_name == "__cuda_array_interface__":
            announce(self, _note_array)  # An array keeps the storage alive itself.
        elif caller.f_globals.get("__name__", "").partition(".")[0] in _TRUSTED_PACKAGES:
            announce(self, note_kernel)
        else:
            announce(self, pin)
        return method(self, *args, **kwargs)

    return wrapper


def _resize_storage(storage: Any, size: int) -> Any:
    with contextlib.ExitStack() as stack:
        for listener in _listeners:
            stack.enter_context(listener.resizing(storage, size))
        unwatch(storage)
        return _resize(storage, size)


def _set_data(tensor: Any, data: Any) -> None:
    _DATA.__set__(tensor, data)
    for each in weakref.getweakrefs(tensor):
        if isinstance(each, OriginalRef):
            each.reassigned = tensor


def _wrap_to_dlpack() -> None:
    """Wrap it for good, and in every module, since programs import it by name."""
    original = torch.utils.dlpack.to_dlpack
    wrapper = _exposing(original, expose)
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType) and module is not torch._C:
            names = object.__getattribute__(module, "__dict__")  # A lazy module stays unloaded.
            names.update({name: wrapper for name, each in list(names.items()) if each is original})


_wrap_to_dlpack()
_PYTHON = torch._C.DispatchKey.Python  # A subclass with this key has no memory of its own.
_WRAPPERS: dict[tuple[object, str], Any] = {
    **{
        (_Tensor, name): _exposing(getattr(_Tensor, name), expose)
        for name in ("data_ptr", "const_data_ptr", "numpy", "__dlpack__")
        if hasattr(_Tensor, name)
    },
    (_Tensor, "data"): property(_DATA.__get__, _set_data),
    (_Storage, "data_ptr"): _exposing(_Storage.data_ptr, _expose_storage),
    (_Storage, "resize_"): _resize_storage,
}
_ORIGINALS = {(owner, name): getattr(owner, name) for owner, name in _WRAPPERS}

# The program calls these, even from compiled code. All of `_exposing`'s wrappers share their code.
ENTRY_POINTS = _WRAPPERS[_Tensor, "numpy"], _resize_storage, _set_data
