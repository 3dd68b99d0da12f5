"""Awaitable versions of the calls that can block for a long time.

Each call runs on its own thread, and cancelling it ends its wait. A swap that has started still
completes, and cancelling a group's call breaks the group.
"""

import asyncio
import contextlib
import functools
import math
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from memlease._internal.buffers.buffer import Buffer
from memlease._internal.buffers.watching import Update, Watch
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
    "watch",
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
    allow_pickle: bool = False,
    client: Client | None = None,
) -> Any:
    """Return a buffer's value, as `memlease.get` does."""
    return await _run(
        lambda: (client or default_client(timeout)).get(
            name,
            timeout=timeout,
            writable=writable,
            like=like,
            owner=owner,
            allow_pickle=allow_pickle,
        )
    )


def watch(
    name: str,
    *,
    timeout: float = math.inf,
    like: str | None = None,
    owner: int | str | None = None,
    allow_pickle: bool = False,
    client: Client | None = None,
) -> AsyncIterator[Update]:
    """Yield a name's updates to `async for`, as `memlease.watch` does."""
    return _Watch(
        lambda: (client or default_client(timeout)).watch(
            name, timeout=timeout, like=like, owner=owner, allow_pickle=allow_pickle
        )
    )


class _Watch:
    """Unlike a generator, it goes on after a step is cancelled, and that step loses no update."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._watch: Callable[[], Watch] = functools.cache(start)  # Connecting may block.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Update:
        update = await _run(lambda: self._watch().newest())
        return self._watch().advance_to(update)


async def view(buffer: Buffer, *, like: str | None = None) -> Any:
    """Return an array that uses the buffer's memory, as `Buffer.view` does."""
    return await _run(lambda: buffer.view(like=like))


async def swap_out(buffer: Buffer) -> None:
    """Move the buffer to a tier, as `Buffer.swap_out` does."""
    await _run(buffer.swap_out)


async def swap_in(buffer: Buffer) -> None:
    """Move the buffer back to its device, as `Buffer.swap_in` does."""
    await _run(buffer.swap_in)


async def prefetch(buffer: Buffer) -> None:
    """Start to swap the buffer in, as `Buffer.prefetch` does."""
    await _run(buffer.prefetch)


async def state(buffer: Buffer) -> str:
    """Return where the buffer's contents are, as `Buffer.state` does."""
    return await _run(lambda: buffer.state)


async def barrier(group: Group, timeout: float | None = None) -> None:
    """Wait for every rank of the group, as `Group.barrier` does."""
    await _run(lambda: group.barrier(timeout))


async def broadcast(
    group: Group, data: "Bytes | None", root: int = 0, *, timeout: float | None = None
) -> bytes:
    """Return the root's `data` on every rank, as `Group.broadcast` does."""
    return await _run(lambda: group.broadcast(data, root, timeout=timeout))


async def all_gather(group: Group, data: "Bytes", *, timeout: float | None = None) -> list[bytes]:
    """Return every rank's `data`, as `Group.all_gather` does."""
    return await _run(lambda: group.all_gather(data, timeout=timeout))


async def group_barrier(
    server_addr: str, port: int, size: int, rank: int, *, timeout: float | None = None
) -> None:
    """Wait for `size` processes, as `memlease.group_barrier` does."""
    await _run(lambda: _barrier.group_barrier(server_addr, port, size, rank, timeout=timeout))


async def _run(call: Callable[[], _T]) -> _T:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    task = Task(call, wake)
    try:
        if not task.start():
            raise Error("cannot start a thread for this call: await fewer calls at once")
        await done.wait()
    except BaseException:
        task.cancel()
        raise
    return task.result()
