"""Pickling a block of shared memory by reference. The receiver maps the same memory."""

import copyreg
from typing import Any

from memlease._internal import default, native, streams
from memlease._internal.buffers import receivers
from memlease._internal.buffers.views import Access, View, open_view, take_reference
from memlease._internal.heap.block import Block
from memlease._internal.lease.hold import Hold
from memlease._internal.lease.session import sessions
from memlease_common.registry import Registry
from memlease_common.v1 import memory_pb2 as pb


def access_to(block: Block) -> Access | None:
    """Return how a buffer's block is mapped, or None if the block is from a heap."""
    if isinstance(owner := block._owner, native.Pin):
        return Access.PRIVATE if owner.is_private else Access.READ
    return owner.access if isinstance(owner, View) and not owner.is_borrowed else None


def block_around(address: int) -> Block | None:
    """Search the live views for the host block that has this address in it."""
    for session in sessions.alive():
        for view in session.views.alive():
            block: Block | None = None if view.gpu else view.live_block()
            if block is not None and block._address <= address < block._address + block.size:
                return block
    pin = next((pin for pin in native.live_pins() if pin.contains(address)), None)
    return pin.session.table.client.block_of(pin) if pin else None


def is_shared(block: Block) -> bool:
    return access_to(block) is not None or block.device == "cpu_shared"


def can_send(block: Block) -> bool:
    return is_shared(block) and bool(block.size) and block._owner.session.usable


def _send_block(block: Block) -> tuple[Any, ...]:
    _ = block.ptr  # This raises if the block has been freed.
    if not can_send(block):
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
        if owner.gpu and owner.access.writes:  # The receiver's streams cannot wait for ours.
            streams.synchronize(owner.gpu)
    elif isinstance(owner, native.Pin):
        hold, offset = owner.holds.hold_id, owner.offset
        request = pb.LendBlockRequest(hold_id=hold, offset_bytes=offset, size_bytes=block.size)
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

    access = access_to(block) or Access.WRITE
    return _borrow, (str(session.address), session.call("LendBlock", request, accept), access)


def _borrow(address: str, buffer_id: int, access: Access) -> Block:
    session = default.connector_at(address).session()
    reference = take_reference(session, buffer_id)
    request = pb.OpenBufferRequest(id=buffer_id, writable=access.writes)
    request.need_descriptor = access is Access.PRIVATE
    view: View = open_view(session, request, lambda _: access)[1]
    reference.release()
    return view.block()


class Lent:
    """Pickles an array's block by reference, even if `free` has been called on the block."""

    def __init__(self, block: Block) -> None:
        self._block = block

    def __reduce__(self) -> tuple[Any, ...]:
        return _lend(self._block)


_being_sent: Registry[Lent] = Registry()


def lent(block: Block) -> Lent:
    """Return the same object for all arrays of a block in a message, so that it is lent once."""
    return _being_sent.setdefault(id(block), Lent(block))


copyreg.pickle(Block, _send_block)
