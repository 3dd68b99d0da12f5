"""Making multiprocessing and joblib send arrays in shared memory by reference.

Each of their picklers gets a `reducer_override`, which pickle asks before any other reducer. It
leaves alone whatever is not in memlease's memory. Other picklers still copy every array.
"""

import functools
import pickle
import sys
from typing import Any

import numpy

from memlease._internal import imports, native
from memlease._internal.buffers import arrays, lending, receivers, reducers, sources
from memlease._internal.buffers.reducers import Reduced
from memlease._internal.buffers.views import Access
from memlease._internal.heap.block import Block


@functools.cache
def enable() -> None:
    imports.when_imported(
        "multiprocessing.reduction", lambda module: _extend(module.ForkingPickler)
    )
    imports.when_imported("joblib.pool", lambda module: _extend(module.CustomizablePickler))
    loky = "joblib.externals.loky.backend.reduction"
    imports.when_imported(loky, lambda module: _extend(module.get_loky_pickler()))


def _extend(pickler: Any) -> None:
    earlier = getattr(pickler, "reducer_override", None)

    def reducer_override(self: pickle.Pickler, value: Any) -> Any:
        return _reduce(value) or (earlier(self, value) if earlier else NotImplemented)

    pickler.reducer_override = reducer_override


def _reduce(value: Any) -> Reduced | None:
    if isinstance(value, numpy.ndarray | memoryview):
        return _reduce_on_host(value)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _reduce_tensor(value)
    if reducers.is_storage(value):
        # PyTorch's own reducer would move the storage out of its block.
        block = arrays.block_at(reducers.bytes_of(value).data_ptr())
        is_ours = block is not None and lending.is_shared(block)
        return reducers.reduce_storage(value, lambda data: data) if is_ours else None
    if sources.is_array(value):  # It is CuPy's.
        if (block := arrays.block_at(value.data.mem.ptr)) and _may_send(block, value):
            return _receive_array, (lending.lent(block), "cupy", *_geometry(block, value), True)
    elif arrow := sys.modules.get("pyarrow"):
        return _reduce_arrow(arrow, value)
    return None


def _reduce_arrow(arrow: Any, value: Any) -> Reduced | None:
    if type(value) is not arrow.Buffer:
        chunk = reducers.only_chunk_of(value)
        buffers = filter(None, chunk.buffers()) if chunk is not None else ()
        is_ours = any(arrays.block_at(each.address) for each in buffers)
        return reducers.reduce_arrow(value) if is_ours else None
    block = arrays.block_at(value.address) if value.is_cpu and value.size else None
    if block is None or not _may_send(block, numpy.frombuffer(value, "u1")):
        return None
    place = value.address - block._address, value.size
    return arrow.py_buffer, (_Reduced(_receive_bytes, (lending.lent(block), *place, True)),)


class _Reduced:
    """Pickles as the result of a call."""

    def __init__(self, *reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Reduced:
        return self._reduced


def _block_under(value: Any) -> Block | None:
    """Return the block that an array or a memoryview is a view of, if it is one of a block."""
    owner = value
    while isinstance(owner, numpy.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if owner is None or isinstance(owner, bytes | bytearray):
        return None
    if isinstance(owner, Block):
        return owner
    # Another library made the array, as `Tensor.numpy` does, and hides where its memory is from.
    return lending.block_around(numpy.asarray(value).ctypes.data)


def _reduce_on_host(value: Any) -> Reduced | None:
    block = _block_under(value)
    if block is None or not _may_send(block, array := numpy.asarray(value)):
        return None
    reference, geometry = lending.lent(block), _geometry(block, array)
    if isinstance(value, memoryview):
        is_bytes = value.format == "B" and value.ndim == 1 and value.contiguous
        arguments = reference, geometry[2], value.nbytes, value.readonly
        return (_receive_bytes, arguments) if is_bytes else None
    if type(value) is not numpy.ndarray:
        return reducers.reduce_array(value, lambda plain: plain)
    return _receive_array, (reference, "numpy", *geometry, array.flags.writeable)


def _reduce_tensor(tensor: Any) -> Reduced | None:
    if not sources.is_dense_tensor(tensor):
        # PyTorch cannot send a quantised tensor without moving its storage, but pickle can.
        is_ours = tensor.is_quantized and arrays.block_at(tensor.untyped_storage().data_ptr())
        return tensor.__reduce_ex__(pickle.HIGHEST_PROTOCOL) if is_ours else None
    storage = tensor.untyped_storage()
    block = arrays.block_at(storage.data_ptr())
    if block is None and tensor.is_cpu and not storage.resizable():  # As from `torch.from_numpy`.
        block = lending.block_around(storage.data_ptr())
    if block is None or not (tensor.is_leaf and lending.is_shared(block)):
        return None
    copies = tensor.requires_grad and not lending.access_to(block)

    def wrap(data: Any) -> _Reduced:
        if copies or not _may_send(block, data):
            return _Reduced(pickle.loads, (pickle.dumps(data.clone()),))
        whole = _Reduced(
            _receive_storage,
            (lending.lent(block), storage.data_ptr() - block._address, storage.nbytes()),
        )
        size = data.element_size()
        geometry = data.dtype, data.shape, data.storage_offset() * size
        return _Reduced(
            arrays.tensor_in, (whole, *geometry, [step * size for step in data.stride()])
        )

    return reducers.reduce_tensor(tensor, wrap)


def _may_send(block: Block, array: Any) -> bool:
    """Return whether a receiver that maps the block would find the array's contents there."""
    if not lending.can_send(block):
        return False
    if (access := lending.access_to(block)) is None:
        return True
    if receivers.may_be_elsewhere():
        return False
    if block._owner.gpu or access.writes:
        return True
    start, end = sources.source_of(array).bounds
    written = native.has_private_pages(start, end - start)
    # If the kernel does not say, only a read-only array is taken to be unchanged.
    return access is Access.READ if written is None else not written


def _geometry(block: Block, array: Any) -> tuple[Any, ...]:
    return (
        array.dtype,
        array.shape,
        sources.source_of(array).address - block._address,
        array.strides,
    )


def _receive_array(
    block: Block, like: str, dtype: Any, shape: Any, offset: int, strides: Any, writable: bool
) -> Any:
    enable()
    array = arrays.from_block(block, like, dtype, shape, offset, strides)
    if not writable:
        array.flags.writeable = False
    return array


def _receive_bytes(block: Block, offset: int, size: int, readonly: bool) -> memoryview:
    enable()
    data = arrays.bytes_over(block, offset, size)
    return data.toreadonly() if readonly else data


def _receive_storage(block: Block, offset: int, size: int) -> Any:
    enable()
    return arrays.storage_over(block, offset, size)
