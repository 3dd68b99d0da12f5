"""Sharing the tensors that a library puts into a model, when it loads the model or moves it.

Each process builds its own model, so only the tensors are stored. Everything else about the model
is what the library made it, and what the program has done to it since.
"""

import logging
import operator
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import xxhash
from torch._subclasses import FakeTensor

from memlease._internal.client import default_client
from memlease._internal.models import weights
from memlease.huggingface import _names
from memlease.torch import shared_model
from memlease_common.errors import Error

Tensors = dict[str, Any]  # By their paths in the model when it was loaded.

_FORMAT = 1  # Raise this when `_Stored` changes.
_CONVERSIONS = tuple(
    f"Module.{name}." for name in ("to", "cuda", "cpu", "half", "bfloat16", "float", "double")
)


class CannotShare(Exception):
    """Its text completes "is not shared, because"."""


@dataclass
class _Stored:
    """Stored pickles refer to this class and the next by name."""

    tensors: Tensors
    digests: dict[str, bytes]  # Of the tensors on the host.
    result: Any


class _Holder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, tensors: Tensors, result: Any = None) -> None:
        super().__init__()
        digests = {path: _digest(each) for path, each in tensors.items() if each.is_cpu}
        self.stored = _Stored(tensors, digests, result)


class _Attached(NamedTuple):
    """What a model has of a shared copy. It holds no tensor, so the copy can be swapped out."""

    name: str
    source: str  # The checkpoint's first file.
    paths: dict[int, str]  # By address.
    digests: dict[str, bytes]
    kinds: set[tuple[Any, Any, int]]  # The tensors' devices, dtypes and numbers of dimensions.


_attached: "weakref.WeakKeyDictionary[Any, _Attached]" = weakref.WeakKeyDictionary()


def load(model: Any, files: Any, settings: object, fill: Callable[[], Any]) -> Any:
    """Do what `fill` does to an empty model, by attaching if possible, and return its result."""
    slots = dict(_slots(model))
    empty = {path: getattr(*slot) for path, slot in slots.items()}
    shapes = [(path, each.shape, str(each.dtype)) for path, each in empty.items()]
    kind = type(model).__module__, type(model).__qualname__
    name = _names.of_checkpoint(files, [_FORMAT, torch.__version__, kind, shapes, settings])

    def load_tensors() -> _Holder:
        _names.delete_superseded(name)
        try:
            result = fill()
            now = {path: getattr(*slot) for path, slot in slots.items()}
        finally:  # The model must not keep this copy alive.
            for path, slot in slots.items():
                setattr(*slot, empty[path])
        filled = {path: each for path, each in now.items() if each is not empty[path]}
        if any(each.is_meta or isinstance(each, FakeTensor) for each in filled.values()):
            raise CannotShare("its weights were loaded without data, as under init_empty_weights")
        return _Holder(filled, result)

    stored = _share(name, source := os.path.realpath(files[0]), load_tensors)
    for path, tensor in stored.tensors.items():
        setattr(*slots[path], tensor)
    _hand_over(model, name, source, stored)
    return stored.result


def convert(model: Any, function: Any, apply: Callable[[Any], Any]) -> None:
    """Do what `apply(function)` does for `Module.to`, and share the converted tensors."""
    attached = _attached.get(model)
    if attached and getattr(function, "__qualname__", "").startswith(_CONVERSIONS):
        try:
            if change := _effect(function, attached):
                _convert(model, _attached.pop(model), change, function, apply)
                return
        except CannotShare as reason:
            _attached.pop(model, None)
            report(type(model), reason)
    apply(function)


def _effect(function: Any, attached: _Attached) -> list[object]:
    """Describe what a conversion does to each kind of tensor. It is empty if nothing changes."""
    kinds = sorted(attached.kinds, key=str)
    samples = [torch.empty((2,) * rank, dtype=dtype, device=at) for at, dtype, rank in kinds]
    results = list(map(function, samples))
    if all(map(operator.is_, results, samples)):
        return []
    return [(device_name(each.device), each.dtype, each.stride()) for each in results]


def _convert(
    model: Any, old: _Attached, change: object, function: Any, apply: Callable[[Any], Any]
) -> None:
    if len(old.digests) < len(old.paths):
        raise CannotShare("it was moved or converted after it had reached a GPU")
    found = [getattr(*slot).detach() for _, slot in _slots(model)]
    sources = {old.paths[at]: each for each in found if (at := _address(each)) in old.paths}
    # A write through `.data`, as when an adapter is merged, leaves no trace but in the bytes.
    if {path: _digest(each) for path, each in sources.items()} != old.digests:
        raise CannotShare("its weights were changed before it was moved or converted")
    name = _names.derived(old.name, change)
    stored = _share(
        name, old.source, lambda: _Holder({path: function(t) for path, t in sources.items()})
    )
    unused = dict(stored.tensors)

    def shared_or_converted(tensor: Any) -> Any:
        path = old.paths.get(_address(tensor))
        if path in unused and tensor.is_set_to(sources[path]):
            return unused.pop(path)  # A conversion parts two parameters that have one memory.
        return function(tensor)

    apply(shared_or_converted)
    _hand_over(model, name, old.source, stored)


def _share(name: str, source: str, make: Callable[[], _Holder]) -> _Stored:
    try:
        # The name already tells one state of the files from another.
        return shared_model(name, make, version=0, source=source, swappable=False).stored
    except Error as error:
        raise CannotShare(f"the daemon cannot provide it: {error}") from None


def _hand_over(model: Any, name: str, source: str, stored: _Stored) -> None:
    """Treat the model as one that `shared_model` has returned."""
    tensors = stored.tensors
    paths = {each.data_ptr(): path for path, each in tensors.items() if each.numel()}
    digests = {path: stored.digests[path] for path in paths.values() if path in stored.digests}
    kinds = {(each.device, each.dtype, each.dim()) for each in tensors.values()}
    _attached[model] = _Attached(name, source, paths, digests, kinds)
    weights.manage(model, default_client()._connector, name, swappable=True, copy_on_write=True)


def _slots(model: Any) -> Iterator[tuple[str, tuple[Any, str]]]:
    """Yield the path of each parameter and buffer, with its module and its name there."""
    for prefix, module in model.named_modules():
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is not None:
                yield f"{prefix}.{key}", (module, key)


def _address(tensor: Any) -> int:
    return int(tensor.data_ptr()) if tensor.layout is torch.strided else 0


def _digest(tensor: Any) -> bytes:
    digest = xxhash.xxh3_128(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    if tensor.numel():
        digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.digest()


def device_name(device: Any) -> str:
    """Return a name for a device that means the same in every process."""
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise CannotShare(f"memlease does not manage the device {device}")
    return "cpu" if device.type == "cpu" else str(torch.cuda.get_device_properties(device).uuid)


def report(kind: type, reason: object) -> None:
    # A handler may keep the record, and an exception's traceback would keep the weights.
    logging.getLogger("memlease").warning(
        "memlease: %s is not shared, because %s", kind.__name__, str(reason)
    )
