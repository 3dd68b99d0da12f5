"""Pickling shared blocks, and the arrays over them, by reference: the receiver borrows them."""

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

_under_tensors: "weakref.WeakValueDictionary[int, Block]" = weakref.WeakValueDictionary()


def _can_send(block: object) -> bool:
    if not isinstance(block, Block) or block.device != "cpu_shared" or not block.size:
        return False
    owner = block._owner
    return owner.session.usable and (owner.is_lent if isinstance(owner, View) else True)


def _send_block(block: Block) -> tuple[Any, ...]:
    address = block.ptr
    if not _can_send(block):
        raise TypeError(
            "only a block on cpu_shared can be sent, by the process that has its lease: "
            "send an array to copy it, or share it with put()"
        )
    return _lend(block, address)


def _lend(block: Block, address: int) -> tuple[Any, ...]:
    owner, session = block._owner, block._owner.session
    if not block._freed:  # Otherwise an array lies over it, so it has been exported already.
        block._export()
    if isinstance(owner, View):
        request = pb.LendBlockRequest(hold_id=owner.hold_id)
    else:
        start, _, hold = owner.segment_at(address)
        offset = address - start
        request = pb.LendBlockRequest(hold_id=hold, offset_bytes=offset, size_bytes=block.size)
    request.receivers.CopyFrom(receivers.of_message())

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


class _Lent:
    """Pickles as the block does, also when that has been freed under its arrays."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def __reduce__(self) -> tuple[Any, ...]:
        return _lend(self._block, self._block._address)


# Arrays. Only multiprocessing's pickler is changed, so that an array saved to a file is whole.


@functools.cache
def send_arrays_by_reference() -> None:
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
        return _receive_array, (_Lent(block), *layout)

    ForkingPickler.register(numpy.ndarray, reduce)


def _receive_array(
    block: Block, shape: Any, dtype: Any, offset: int, strides: Any, writable: bool
) -> Any:
    import numpy

    send_arrays_by_reference()
    array = numpy.ndarray(shape, dtype, block, offset, strides)
    array.flags.writeable = writable
    return array


def note_tensor(block: Block, offset: int = 0) -> None:
    """A tensor does not say what its storage lies on, so this remembers."""
    _under_tensors[block._address + offset] = block
    _wrap_tensor_reducer()


@functools.cache
def _wrap_tensor_reducer() -> None:
    from multiprocessing.reduction import ForkingPickler

    import torch
    from torch.multiprocessing.reductions import reduce_tensor

    def reduce(tensor: Any) -> Any:
        dense = tensor.layout is torch.strided and tensor.is_cpu and not tensor.is_nested
        block = _under_tensors.get(tensor.untyped_storage().data_ptr()) if dense else None
        if block is None or not tensor.is_leaf:
            return reduce_tensor(tensor)
        if tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or not _can_send(block):
            # PyTorch would move the tensor itself into memory of its own, and so out of ours.
            copy = tensor.detach().resolve_conj().resolve_neg().clone()
            return reduce_tensor(copy.requires_grad_(tensor.requires_grad))
        layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
        return _receive_tensor, (_Lent(block), *layout)

    ForkingPickler.register(torch.Tensor, reduce)


def _receive_tensor(block: Block, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
    import torch

    note_tensor(block)
    storage = torch.frombuffer(block, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, offset, shape, strides)


copyreg.pickle(Block, _send_block)
