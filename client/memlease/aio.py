"""Awaitable forms of the calls that can take long.

Each runs on a thread of its own, and cancelling it ends its wait in the daemon. A move that has
begun is finished all the same, and a group that was waited for breaks.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from memlease._internal.buffers.buffer import Buffer
from memlease._internal.client import Client, default_client
from memlease._internal.groups import barrier as _barrier
from memlease._internal.groups.group import Group
from memlease_common.errors import Error
from memlease_common.tasks import Task

if TYPE_CHECKING:
    from collections.abc import Buffer as Bytes

__all__ = [
    "all_gather",
    "barrier",
    "broadcast",
    "get",
    "group_barrier",
    "prefetch",
    "state",
    "swap_in",
    "swap_out",
    "view",
]
__dir__ = __all__.copy

_T = TypeVar("_T")


async def get(
    name: str,
    *,
    timeout: float = 0,
    writable: bool = False,
    like: str | None = None,
    owner: int | str | None = None,
    client: Client | None = None,
) -> Any:
    """As `memlease.get`."""
    return await _run(
        lambda: (client or default_client(timeout)).get(
            name, timeout=timeout, writable=writable, like=like, owner=owner
        )
    )


async def view(buffer: Buffer, *, like: str | None = None) -> Any:
    """As `Buffer.view`."""
    return await _run(lambda: buffer.view(like=like))


async def swap_out(buffer: Buffer) -> None:
    """As `Buffer.swap_out`."""
    await _run(buffer.swap_out)


async def swap_in(buffer: Buffer) -> None:
    """As `Buffer.swap_in`."""
    await _run(buffer.swap_in)


async def prefetch(buffer: Buffer) -> None:
    """As `Buffer.prefetch`."""
    await _run(buffer.prefetch)


async def state(buffer: Buffer) -> str:
    """As `Buffer.state`."""
    return await _run(lambda: buffer.state)


async def barrier(group: Group, timeout: float | None = None) -> None:
    """As `Group.barrier`."""
    await _run(lambda: group.barrier(timeout))


async def broadcast(
    group: Group, data: "Bytes | None", root: int = 0, *, timeout: float | None = None
) -> bytes:
    """As `Group.broadcast`."""
    return await _run(lambda: group.broadcast(data, root, timeout=timeout))


async def all_gather(group: Group, data: "Bytes", *, timeout: float | None = None) -> list[bytes]:
    """As `Group.all_gather`."""
    return await _run(lambda: group.all_gather(data, timeout=timeout))


async def group_barrier(
    server_addr: str, port: int, size: int, rank: int, *, timeout: float | None = None
) -> None:
    """As `memlease.group_barrier`."""
    await _run(lambda: _barrier.group_barrier(server_addr, port, size, rank, timeout=timeout))


async def _run(call: Callable[[], _T]) -> _T:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    task = Task(call, wake)
    try:
        if not task.start():
            raise Error("no thread can be started for this call: make fewer at once")
        await done.wait()
    except BaseException:
        task.cancel()
        raise
    return task.result()
