"""Awaitable forms of the calls that can take long.

Each runs on a thread of its own, and cancelling it ends its wait in the daemon. A move that has
begun is finished all the same.
"""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from memlease import _default
from memlease._buffer import Buffer
from memlease._client import Client
from memlease._shield import Interruption

__all__ = ["get", "prefetch", "state", "swap_in", "swap_out", "view"]

_T = TypeVar("_T")


async def get(
    name: str,
    *,
    timeout: float = 0,
    writable: bool = False,
    like: str | None = None,
    client: Client | None = None,
) -> Any:
    """As `memlease.get`."""
    return await _run(
        lambda: (client or _default.default()).get(
            name, timeout=timeout, writable=writable, like=like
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


async def _run(call: Callable[[], _T]) -> _T:
    loop, interruption = asyncio.get_running_loop(), Interruption()
    done = asyncio.Event()
    # Not a future, which would keep a view alive, and its buffer in place, after its user is done.
    results: list[_T] = []
    errors: list[BaseException] = []

    def work() -> None:
        try:
            with interruption:
                results.append(call())
        except BaseException as error:
            errors.append(error)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(done.set)

    threading.Thread(target=work, name="memlease-aio", daemon=True).start()
    try:
        await done.wait()
    except asyncio.CancelledError:
        interruption.fire()
        raise
    if errors:
        raise errors.pop()
    return results.pop()
