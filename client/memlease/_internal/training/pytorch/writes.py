"""Noticing the writes to PyTorch's storages that its dispatcher does not show.

There are two ways, and each sees what the other cannot. A watched storage is marked copy-on-write,
with nobody to share it, and any code that asks for its writable address clears that mark. This says
afterwards that a recipe is out of date. An input of a recipe must be dealt with beforehand, so the
Python methods that give out an address, or free a storage, are wrapped while a step is open.
"""

import contextlib
import enum
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch

unwatched = torch._C._DisableTorchDispatch
_Tensor, _Storage = torch.Tensor, torch.UntypedStorage
_is_marked = torch._C._is_cow_tensor
_clear_mark = torch._C.StorageBase.data_ptr
_resize = torch._C.StorageBase.resize_
_DATA = torch._C.TensorBase.data
# Attributes of a storage, whose object lasts as long as it does.
_STATE, _FIXED = "_memlease_state", "_memlease_fixed"
_FORGETFUL = "torch", "triton"  # They keep no address that they have asked Python for.


class _State(enum.Enum):
    WATCHED = enum.auto()
    TRUSTED = enum.auto()  # It was to be watched, and could not be marked.
    LENT = enum.auto()


def as_bytes(storage: Any) -> Any:
    with unwatched():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def watch(storage: Any, tensor: Any = None) -> None:
    """Nobody else may have its address. Any `tensor` over it saves making one."""
    state = _State.TRUSTED
    if _listeners:  # PyTorch fails on a marked storage that is resized without the wrapper.
        try:
            with unwatched(), torch._C._AutoDispatchBelowAutograd():
                torch._lazy_clone(as_bytes(storage) if tensor is None else tensor)
            state = _State.WATCHED
        except RuntimeError:  # It is from an allocator that PyTorch cannot mark.
            pass
    setattr(storage, _STATE, state)


def watch_again(tensors: Iterable[Any]) -> None:
    """After a call that only read them. Some of PyTorch's kernels clear the mark all the same."""
    for tensor in tensors:
        if not _is_marked(tensor):
            storage = tensor.untyped_storage()
            if vars(storage).get(_STATE) is _State.WATCHED:
                watch(storage, tensor)


def unwatch(storage: Any) -> None:
    if vars(storage).get(_STATE) is _State.WATCHED:
        if is_exposed(storage):
            setattr(storage, _STATE, _State.LENT)
        else:
            delattr(storage, _STATE)
            _clear_mark(storage)


def mark_lent(storage: Any) -> None:
    unwatch(storage)
    setattr(storage, _STATE, _State.LENT)


def is_exposed(storage: Any, tensor: Any = None) -> bool:
    """Whether something outside the dispatcher may have its address."""
    state = vars(storage).get(_STATE)
    if state is _State.WATCHED:
        return not _is_marked(as_bytes(storage) if tensor is None else tensor)
    # `numpy()` marks a storage as fixed in size, and what is made from NumPy begins so.
    return state is _State.LENT or (state is None and not storage.resizable())


def is_fixed(storage: Any) -> bool:
    """Whether the program may have kept its address, so that it must stay there."""
    return _FIXED in vars(storage)


class Source(weakref.ref[Any]):
    """Refers to a tensor that autograd has saved, and holds it once it may have other data."""

    reassigned: Any = None


class Listener(Protocol):
    def will_lend(self, storage: Any) -> None: ...

    def resizing(self, storage: Any, size: int) -> contextlib.AbstractContextManager[None]: ...


_listeners: tuple[Listener, ...] = ()
_listeners_lock = threading.Lock()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """It hears of every thread's calls."""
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


def lend(tensor: Any, *, fixed: bool = False) -> None:
    """Its address is about to go where writes cannot be seen."""
    with torch._C.DisableTorchFunctionSubclass():
        if not torch._C._has_storage(tensor) or torch._C._dispatch_keys(tensor).has(_PYTHON):
            return
        _lend_storage(tensor.untyped_storage(), fixed=fixed)


def _lend_storage(storage: Any, *, fixed: bool) -> None:
    for listener in _listeners:
        listener.will_lend(storage)
    mark_lent(storage)
    if fixed:
        setattr(storage, _FIXED, True)


def _lending(method: Callable[..., Any], announce: Callable[..., None]) -> Callable[..., Any]:
    is_bare = method.__name__ == "data_ptr"  # An array or a capsule holds the storage itself.

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        announce(self, fixed=is_bare and caller.partition(".")[0] not in _FORGETFUL)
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
        if isinstance(each, Source):
            each.reassigned = tensor


_PYTHON = torch._C.DispatchKey.Python  # A subclass with this key has no memory of its own.
_WRAPPERS: dict[tuple[object, str], Any] = {
    **{
        (_Tensor, name): _lending(getattr(_Tensor, name), lend)
        for name in ("data_ptr", "numpy", "__dlpack__")
    },
    **{(each, "to_dlpack"): _lending(each.to_dlpack, lend) for each in (torch, torch.utils.dlpack)},
    (_Tensor, "data"): property(_DATA.__get__, _set_data),
    (_Storage, "data_ptr"): _lending(_Storage.data_ptr, _lend_storage),
    (_Storage, "resize_"): _resize_storage,
}
_ORIGINALS = {(owner, name): getattr(owner, name) for owner, name in _WRAPPERS}

ENTRY_POINTS = _WRAPPERS[_Tensor, "numpy"], _resize_storage, _set_data
