"""The process's default client, which the module's functions use."""

import functools
import types
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from memlease._client import Client
from memlease._runtime import Address

P = ParamSpec("P")
R = TypeVar("R")

_current: Client | None = None
_heaps: dict[object, Any] = {}


def connect(
    address: Address | None = None,
    *,
    transport: str = "auto",
    tenant: str | None = None,
    priority: int = 0,
    quota: int | str | None = None,
) -> Client:
    """Makes a `Client`, and makes it the default. Without this, the first use makes one."""
    global _current, _heaps
    client = Client(address, transport=transport, tenant=tenant, priority=priority, quota=quota)
    _current, _heaps = client, client._heaps
    return client


def connected() -> Client | None:
    client = _current
    return None if client is None or client._connection.closed else client


def default() -> Client:
    global _current, _heaps
    while (client := connected()) is None:
        new = Client()
        if connected():  # Another thread was quicker.
            new.close()
        else:
            _current = new
    _heaps = client._heaps
    return client


def alloc(
    size: int | str, device: str | None = None, *, failsafe: bool = False, timeout: float = 0
) -> Any:
    # The hot path, which `Client.alloc` has too. A second Python call would double its cost.
    heap = _heaps.get(device)
    if heap is not None and (block := heap.take(size)) is not None:
        return block
    return default().alloc(size, device, failsafe=failsafe, timeout=timeout)


alloc.__doc__ = Client.alloc.__doc__


def on_default(method: Callable[Concatenate[Client, P], R]) -> Callable[P, R]:
    @functools.wraps(types.MethodType(method, Client))  # Bound, so that no `self` is shown.
    def function(*arguments: P.args, **keywords: P.kwargs) -> R:
        return method(default(), *arguments, **keywords)

    function.__module__, function.__qualname__ = "memlease", method.__name__
    return function
