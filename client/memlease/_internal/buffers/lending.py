"""Pickling `cpu_shared` blocks and their arrays by reference. The receiver borrows the memory."""

import copyreg
import functools
import weakref
from typing import Any

from memlease._internal import default
from memlease._internal.buffers import receivers
from memlease._internal.buffers.views import Access, View, open_view, take_reference
from memlease._internal.heap.block import Block
from memlease._internal.lease.hold import Hold
from memlease_common.v1 import memory_pb2 as pb

_blocks_by_storage: "weakref.WeakValueDictionary[int, Block]" = weakref.WeakValueDictionary()


def _can_send(block: object) -> bool:
    if not isinstance(block, Block) or block.device != "cpu_shared" or not block.size:
        return False
    owner = block._owner
    return owner.session.usable and (owner.is_lent if isinstance(owner, View) else True)


def _send_block(block: Block) -> tuple[Any, ...]:
    _ = block.ptr  # This raises if the block has been freed.
    if not _can_send(block):
        raise TypeError(
            "only a cpu_shared block can be pickled, and only while this process has its lease: "
            "send an array of it, which is copied, or share the data with put()"
        )
    return _lend(block)


def _lend(block: Block) -> tuple[Any, ...]:
    owner, session = block._owner, block._owner.session
    if not block._freed:  # A freed block gets here through an array, so it is exported already.
        block._export()
    if isinstance(owner, View):
        request = pb.LendBlockRequest(hold_id=owner.hold_id)
    else:
        start, _, hold = owner.segment_at(block._address)
        offset = block._address - start
        request = pb.LendBlockRequest(hold_id=hold, offset_bytes=offset, size_bytes=block.size)
    request.receivers.CopyFrom(receivers.find())

    def accept(response: pb.LendBlockResponse, _: list[int]) -> int:
        if response.hold_id:
            loan = [block, Hold(session, response.hold_id)]
            session.when_reclaimed(response.hold_id, loan.clear)
        return response.buffer_id

    return _borrow, (str(session.address), session.call("LendBlock", request, accept))


def _borrow(address: str, buffer_id: int) -> Block:
    session = default.connector_at(address).session()
    reference = take_reference(session, buffer_id)
    request = pb.OpenBufferRequest(id=buffer_id, writable=True)
    view: View = open_view(session, request, lambda _: Access.WRITE)[1]
    reference.release()
    return view.block()


class _ArrayBlock:
    """Pickles an array's block by reference, even if `free` has been called on the block."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def __reduce__(self) -> tuple[Any, ...]:
        return _lend(self._block)


@functools.cache
def send_arrays_by_reference() -> None:
    """Make multiprocessing pickle shared arrays by reference. Other picklers still copy them."""
    from multiprocessing.reduction import ForkingPickler

    import numpy

    def reduce(array: Any) -> Any:
        block = array
        while isinstance(block, numpy.ndarray | memoryview):
            block = block.obj if isinstance(block, memoryview) else block.base
        if not _can_send(block):
            return array.__reduce__()
        offset = array.ctypes.data - block._address
        layout = array.shape, array.dtype, offset, array.strides, array.flags.writeable
        return _receive_array, (_ArrayBlock(block), *layout)

    ForkingPickler.register(numpy.ndarray, reduce)


def _receive_array(
    block: Block, shape: Any, dtype: Any, offset: int, strides: Any, writable: bool
) -> Any:
    import numpy

    send_arrays_by_reference()
    array = numpy.ndarray(shape, dtype, block, offset, strides)
    array.flags.writeable = writable
    return array


def register_tensor(block: Block, offset: int = 0) -> None:
    """Record the block behind a tensor's storage, which the tensor itself does not reveal."""
    _blocks_by_storage[block._address + offset] = block
    _wrap_tensor_reducer()


@functools.cache
def _wrap_tensor_reducer() -> None:
    from multiprocessing.reduction import ForkingPickler

    import torch
    from torch.multiprocessing.reductions import reduce_tensor

    def reduce(tensor: Any) -> Any:
        dense = tensor.layout is torch.strided and tensor.is_cpu and not tensor.is_nested
        block = _blocks_by_storage.get(tensor.untyped_storage().data_ptr()) if dense else None
        if block is None or not tensor.is_leaf:
            return reduce_tensor(tensor)
        if tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or not _can_send(block):
            # Send a copy, because PyTorch would move the original out of its block.
            copy = tensor.detach().resolve_conj().resolve_neg().clone()
            return reduce_tensor(copy.requires_grad_(tensor.requires_grad))
        layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return _receive_tensor, (_ArrayBlock(block), *layout)

    ForkingPickler.register(torch.Tensor, reduce)


def _receive_tensor(block: Block, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
    import torch

    register_tensor(block)
    storage = torch.frombuffer(block, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, offset, shape, strides)


copyreg.pickle(Block, _send_block)
