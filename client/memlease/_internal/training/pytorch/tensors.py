"""Inspecting tensors, rebuilding them from a storage, and finding them in argument lists."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

no_dispatch = torch._C._DisableTorchDispatch  # Hides memlease's own operators from the mode.
has_storage = torch._C._has_storage
use_count = torch._C._storage_Use_Count
next_node_number = torch._C._autograd._get_sequence_nr  # Each thread counts its autograd nodes.

Layout = tuple[Any, int, Any, tuple[int, ...]]  # A tensor's dtype, offset, shape and strides.

_Tensor = torch.Tensor
_PLAIN_TYPES = torch.Tensor, torch.nn.Parameter


def layout_of(tensor: Any) -> Layout:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def tensor_over(storage: Any, layout: Layout) -> Any:
    """Return a new tensor that views the storage. Call it under `no_dispatch`."""
    return torch.empty(0, dtype=layout[0], device=storage.device).set_(storage, *layout[1:])


def as_bytes(storage: Any) -> Any:
    with no_dispatch():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def base_of(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def is_plain(tensor: Any) -> bool:
    """Return whether a storage and a `Layout` are enough to rebuild the tensor's values."""
    return type(tensor) in _PLAIN_TYPES and not (
        tensor.is_conj()
        or tensor.is_neg()
        or tensor.is_nested
        or tensor.is_quantized
        or tensor._is_zerotensor()  # Forward-mode AD makes these, and their address is null.
    )


def has_no_python_state(tensor: Any) -> bool:
    """Return whether the tensor has no subclass or attribute that a new object would lack."""
    return type(tensor) is _Tensor and all(key.startswith("_dynamo") for key in vars(tensor))


def tensors_in(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, _Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def replace(values: Any, kind: type, change: Callable[[Any], Any]) -> list[Any]:
    """Return a copy of nested arguments, in which `change` has replaced each one of a type."""
    replaced = []
    for value in values:
        if issubclass(type(value), kind):
            value = change(value)
        elif type(value) in (list, tuple):
            value = replace(value, kind, change)
        replaced.append(value)
    return replaced
