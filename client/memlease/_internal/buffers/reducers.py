"""Taking special kinds of arrays and tensors apart into plain ones and the rest, for a pickler.

Pickle's own way would copy the elements, and loses the class of a `Parameter`'s subclass. Stored
pickles refer to the `rebuild_` functions by name, so those must keep their names and this module.
"""

import copyreg
import sys
from collections.abc import Callable
from typing import Any

import numpy

from memlease._internal.buffers import sources

Reduced = tuple[Any, ...]
Wrap = Callable[[Any], Any]  # Turns a plain array or tensor into what is pickled in its place.

_PICKLE_METHODS = "__reduce__", "__reduce_ex__", "__setstate__"


def reduce_array(array: Any, wrap: Wrap) -> Reduced | None:
    """Reduce an instance of a subclass of ndarray, unless it has its own way of being pickled."""
    kind = type(array)
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    usual = masked if masked and isinstance(array, masked) else numpy.ndarray
    has_own_way = any(getattr(kind, name) is not getattr(usual, name) for name in _PICKLE_METHODS)
    if has_own_way or not sources.is_plain_dtype(array.dtype):
        return None
    state = dict(getattr(array, "__dict__", {}))
    if isinstance(mask := state.get("_mask"), numpy.ndarray) and usual is masked:
        state["_mask"] = wrap(mask)
    plain = wrap(numpy.ndarray.view(array, numpy.ndarray))
    return rebuild_array, (kind, plain), state or None, None, None, rebuild_attributes


def rebuild_array(kind: type[Any], array: Any) -> Any:
    return array.view(kind)


def rebuild_attributes(array: Any, state: dict[str, Any]) -> None:
    vars(array).update(state)


def reduce_tensor(tensor: Any, wrap: Wrap) -> Reduced | None:
    """Reduce a dense tensor of any class, unless it has its own way of being pickled."""
    torch, kind = sys.modules["torch"], type(tensor)
    usual = torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__
    if kind.__reduce_ex__ not in usual or not sources.is_dense_tensor(tensor):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        data, requires_grad = tensor.detach(), tensor.requires_grad and tensor.is_leaf
    conj, neg = data.is_conj(), data.is_neg()
    arguments = kind, wrap(with_bits(data, conj, neg)), requires_grad, conj, neg
    state = torch._utils._get_obj_state(tensor)
    return rebuild_tensor, arguments, state or None, None, None, rebuild_tensor_state


def rebuild_tensor(kind: type[Any], data: Any, requires_grad: bool, conj: bool, neg: bool) -> Any:
    torch = sys.modules["torch"]
    return torch.Tensor._make_subclass(kind, with_bits(data, conj, neg), requires_grad)


def rebuild_tensor_state(tensor: Any, state: Any) -> None:
    sys.modules["torch"]._utils._set_obj_state(tensor, state)


def with_bits(tensor: Any, conj: bool, neg: bool) -> Any:
    """Toggle the flags by which PyTorch conjugates or negates a tensor without changing memory."""
    tensor = tensor.conj() if conj else tensor
    return tensor._neg_view() if neg else tensor


def is_storage(value: object) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and type(value) in (torch.TypedStorage, torch.UntypedStorage))


def bytes_of(storage: Any) -> Any:
    """Return a flat uint8 tensor over a storage."""
    torch = sys.modules["torch"]
    untyped = getattr(storage, "_untyped_storage", storage)
    return torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)


def reduce_storage(storage: Any, wrap: Wrap) -> Reduced:
    """Reduce the storage by which PyTorch pickles quantised tensors and some subclasses."""
    return rebuild_storage, (wrap(bytes_of(storage)), getattr(storage, "dtype", None))


def rebuild_storage(data: Any, dtype: Any) -> Any:
    torch = sys.modules["torch"]
    # The range may be part of a larger storage, if the value also has other views of it.
    whole, start = data.untyped_storage(), data.storage_offset()
    storage = whole if whole.nbytes() == data.numel() else whole[start : start + data.numel()]
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype or torch.uint8, _internal=True)


def reduce_arrow(value: Any) -> Reduced | None:
    """Reduce an Arrow array, or a pandas column of one, where pickle would store or copy more."""
    if not (arrow := sys.modules.get("pyarrow")):
        return None
    if isinstance(value, arrow.Array):  # A slice would store all that it was cut from.
        is_slice = value.offset or 2 * value.nbytes < value.get_total_buffer_size()
        return arrow.concat_arrays([value]).__reduce__() if is_slice else None
    if (chunk := only_chunk_of(value)) is None:
        return None
    # pandas would first copy the chunks into one, even though there is only one.
    state = vars(value) | {"_pa_array": chunk, "_cache": {}}
    return copyreg.__newobj__, (type(value),), state  # type: ignore[attr-defined]


def only_chunk_of(value: Any) -> Any:
    """Return the Arrow array that is all of a pandas column, or None for any other value."""
    column = getattr(sys.modules.get("pandas.arrays"), "ArrowExtensionArray", None)
    if column and isinstance(value, column) and type(value).__getstate__ is column.__getstate__:
        chunks: list[Any] = getattr(vars(value).get("_pa_array"), "chunks", [])
        return chunks[0] if len(chunks) == 1 else None
    return None


def reduce_frame(value: Any) -> Reduced | None:
    """Reduce a DataFrame or a Series, whose memory other pandas objects may lazily share."""
    frame = getattr(sys.modules.get("pandas.core.generic"), "NDFrame", None)
    if not (frame and isinstance(value, frame)):
        return None
    reduced = value.__reduce_ex__(5)
    return (*reduced[:3], None, None, rebuild_frame) if len(reduced) > 2 else None


def rebuild_frame(frame: Any, state: Any) -> None:
    """Restore a frame, and tell pandas that its columns are shared, so that a write copies them."""
    frame.__setstate__(state)
    for block in frame._mgr.blocks:
        if references := getattr(block, "refs", None):
            references.add_index_reference(rebuild_frame)  # Any object that never dies will do.


def rebuild_writable_frame(frame: Any, state: Any) -> None:
    frame.__setstate__(state)
