"""Pickling a value around its arrays, which are stored beside the pickle and never copied back.

An array is the caller's own if it can be reached through containers and dataclasses. The arguments
`like` and `device` apply to such arrays, and they are read-only. Any other array belongs to some
object, such as a DataFrame, which gets it back as it was, and can write to it copy-on-write.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy

from memlease._internal.buffers import reducers, sources, structure
from memlease._internal.buffers.packing import Own, Packer
from memlease._internal.heap.block import Block
from memlease_common.errors import Error, quote
from memlease_common.layout import PICKLE_BUFFER
from memlease_common.signals import raise_if_from_handler

_ATOMS = frozenset([str, bytes, int, float, bool, complex, type(None)])
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)


def stored_array(index: int, convert: bool, writable: bool) -> NoReturn:
    """Stand for an array in a pickle. Stored pickles name it, and `loads` substitutes another."""
    raise pickle.UnpicklingError("only memlease can load this pickle")


class _Stored(NamedTuple):
    position: int
    convert: bool  # Whether the reader's `like` applies.
    writable: bool

    def __reduce__(self) -> reducers.Reduced:
        return stored_array, tuple(self)


class Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, packer: Packer, value: object) -> None:
        super().__init__(file, 5, buffer_callback=functools.partial(_store_buffer, packer))
        self._packer = packer
        self._own = {id(each) for each, _ in _walk(value, _contents)}

    def reducer_override(self, value: Any) -> Any:
        is_own = id(value) in self._own
        if isinstance(value, Block):
            raise TypeError("a block has no dtype or shape: share an array of it")
        if sources.is_array(value) or (
            is_own and structure.is_bare(value) and not structure.is_lazy(value)
        ):
            return self._store(value, convert=is_own, is_own=is_own).__reduce__()
        store = functools.partial(self._store, convert=False, is_own=is_own)
        if isinstance(value, numpy.ndarray):
            return reducers.reduce_array(value, store) or NotImplemented
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return self.reduce_tensor(value, store)
        if reducers.is_storage(value) and reducers.bytes_of(value).device.type in ("cpu", "cuda"):
            return reducers.reduce_storage(value, store)
        return reducers.reduce_frame(value) or reducers.reduce_arrow(value) or NotImplemented

    def reduce_tensor(self, tensor: Any, store: reducers.Wrap) -> Any:
        if reduced := reducers.reduce_tensor(tensor, store):
            return reduced
        if tensor.is_mkldnn:  # Its layout is private to that library, so each reader converts it.
            return operator.methodcaller("to_mkldnn"), (tensor.to_dense(),)
        target, device = self._packer.target, tensor.device
        here = device.index if device.type == "cuda" else None
        if (
            not isinstance(target, Own)
            and not tensor.is_meta
            and here != (target and target.ordinal)
        ):
            raise TypeError("this kind of tensor cannot change its device here: move it first")
        return NotImplemented

    def _store(self, array: Any, *, convert: bool, is_own: bool) -> _Stored:
        if sources.is_array(array):
            index = self._packer.add(array, move=convert)
            return _Stored(index, convert, not is_own and getattr(array.flags, "writeable", True))
        return _Stored(self._packer.add(array.detach()), convert, False)


def _store_buffer(packer: Packer, buffer: pickle.PickleBuffer) -> None:
    packer.add_bytes(buffer.raw(), dtype=PICKLE_BUFFER)


def dumps(value: object, packer: Packer, kind: type[Pickler] = Pickler) -> memoryview:
    """Pickle a value. A failure is a `TypeError` that names the part that caused it."""
    file = io.BytesIO()
    try:
        kind(file, packer, value).dump(value)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise_if_from_handler()
        raise TypeError(
            f"cannot share {_path_to_fault(value, packer, kind)}: {error}. "
            "Remove that part, or replace it with something that pickles"
        ) from error
    return file.getbuffer()


def loads(
    data: Any,
    array: Callable[[int, bool, bool], Any],
    buffers: Iterable[Any],
    classes: dict[tuple[str, str], type] | None,
    writable: bool,
) -> Any:
    """Load a pickle. `classes` are used, by module and name, in place of importing them."""
    known: dict[tuple[str, str], Any] = {**(classes or {}), (__name__, "stored_array"): array}
    if writable:
        known[reducers.__name__, "rebuild_frame"] = reducers.rebuild_writable_frame
    unpickler = _Unpickler(io.BytesIO(data), buffers=buffers)
    unpickler.known = known
    try:
        return unpickler.load()
    finally:
        # PyTorch keeps each sparse tensor that it rebuilds in a list, until this has checked it.
        if torch := sys.modules.get("torch"):
            torch._utils._validate_loaded_sparse_tensors()


class _Unpickler(pickle.Unpickler):
    known: dict[tuple[str, str], Any]

    def find_class(self, module: str, name: str) -> Any:
        return self.known.get((module, name)) or super().find_class(module, name)


# Walking a value

Children = Iterator[tuple[str, Any, Any]]  # A format for the step, its key, and the child.
Trail = tuple["Trail", str, Any] | None  # The steps to an object, last step outermost.


def _contents(value: Any) -> Children:
    if isinstance(value, dict):
        yield from (("[{}]", key, each) for key, each in value.items() if type(each) not in _ATOMS)
    elif isinstance(value, _CONTAINERS):
        yield from (("[{}]", at, each) for at, each in enumerate(value) if type(each) not in _ATOMS)
    elif isinstance(value, types.SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        yield from _attributes(value)


def _attributes(value: Any) -> Children:
    """Yield what is in an object's `__dict__` and in its slots."""
    attributes = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                attributes[name] = getattr(value, name)
    return ((f".{name}", None, child) for name, child in attributes.items())


def _everything(value: Any) -> Children:
    if isinstance(value, dict):
        yield from (("<key {}>", key, key) for key in value)
    if isinstance(value, numpy.ndarray) and value.dtype == object:
        yield from (("[{}]", index, each) for index, each in numpy.ndenumerate(value))
    if isinstance(value, (dict, *_CONTAINERS)):
        yield from _contents(value)
    if not isinstance(value, type | types.ModuleType):
        yield from _attributes(value)


def _walk(value: object, children: Callable[[Any], Children]) -> Iterator[tuple[Any, Trail]]:
    """Yield each object that can be reached, with the shortest trail to it."""
    seen = {id(value)}
    queue: collections.deque[tuple[Any, Trail]] = collections.deque([(value, None)])
    while queue:
        yield (found := queue.popleft())
        for step, key, child in children(found[0]):
            if type(child) not in _ATOMS and id(child) not in seen:
                seen.add(id(child))
                queue.append((child, (found[1], step, key)))


def _path_to_fault(value: object, packer: Packer, kind: type[Pickler]) -> str:
    """Pickle the value again, and return the path to the last part that the pickler reached."""
    trails = {id(each): trail for each, trail in _walk(value, _everything)}
    last: list[Trail] = [None]

    class Tracing(kind):  # type: ignore[valid-type, misc]
        def persistent_id(self, each: object) -> None:
            if id(each) in trails:
                last[0] = trails.pop(id(each))

    with contextlib.suppress(Exception):
        Tracing(io.BytesIO(), Packer(packer.target), value).dump(value)
    trail, path = last[0], ""
    while trail:
        trail, step, key = trail
        path = step.replace("{}", quote(key)) + path
    return f"value{path[-1000:]}"
