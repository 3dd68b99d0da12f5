"""Holding shared memory for a forked child, which has its parent's arrays and no lease.

The parent keeps each block that was alive at the fork, so that it is neither reused nor moved. The
child writes a block's number into a pipe when it drops it, and its exit closes the pipe.
"""

import contextlib
import os
import struct
import threading
import weakref

from memlease.heap.block import Block
from memlease.lease.session import sessions

_NUMBER = struct.Struct("I")


class _Forking(threading.local):
    state: tuple[dict[int, Block], int, int] | None = None  # The blocks, and the pipe's two ends.


_forking = _Forking()


def _shared_blocks() -> list[Block]:
    blocks = []
    for session in sessions.alive():
        blocks += [view.live_block() for view in session.views.alive() if not view.gpu]
        for heap in list(session.heaps.values()):
            blocks += heap.blocks() if heap.device == "cpu_shared" else []
    return [block for block in blocks if block is not None]


def _before() -> None:
    if blocks := _shared_blocks():
        for block in blocks:
            if not block._freed:
                block._export()  # So that `free` waits for the last reference too.
        with contextlib.suppress(OSError):  # Even so, a buffer's segment is never reused.
            _forking.state = (dict(enumerate(blocks)), *os.pipe())


def _in_parent() -> None:
    state, _forking.state = _forking.state, None
    if state:
        blocks, reader, writer = state
        os.close(writer)
        threading.Thread(target=_hold, args=(blocks, reader), daemon=True).start()


def _hold(blocks: dict[int, Block], reader: int) -> None:
    while blocks and (said := os.read(reader, 1024 * _NUMBER.size)):
        for (number,) in _NUMBER.iter_unpack(said):
            blocks.pop(number, None)
    blocks.clear()
    os.close(reader)


def _in_child() -> None:
    state, _forking.state = _forking.state, None
    if state:
        blocks, reader, writer = state
        os.close(reader)
        os.set_blocking(writer, False)
        pipe = os.fstat(writer)
        for number, block in blocks.items():
            weakref.finalize(block, _let_go, number, writer, pipe, os.getpid()).atexit = False


def _let_go(number: int, writer: int, pipe: os.stat_result, child: int) -> None:
    # A program may have closed all its descriptors, and opened others. If this says nothing, the
    # block is merely held for longer.
    with contextlib.suppress(OSError):
        if os.getpid() == child and os.path.samestat(os.fstat(writer), pipe):
            os.write(writer, _NUMBER.pack(number))


os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
