"""A tracker's two references to an array: a weak entry, and a handle that owns the array."""

import weakref
from collections.abc import Callable
from typing import Any

from memlease._internal.training.storage.backend import Backend
from memlease._internal.training.storage.tier import Move


def dead_ref() -> Any:
    """Return None, like a weak reference whose object has been collected."""


class Entry(weakref.ref[Any]):
    """Accounts for an array for as long as the array is in memory."""

    __slots__ = ("handle", "idle", "key", "private_copy", "size", "value", "version")
    key: int
    size: int  # The bytes that count against the limit: 0 for an array that predates the step.
    handle: Callable[[], "Handle | None"]
    value: Any  # DTR's `Value`, which says how the array was computed.
    private_copy: Callable[[], "Handle | None"]  # DTR's private copy of the array.
    version: int  # The framework's version counter when the private copy was made.
    idle: bool  # Whether LMS counts the array as idle.


class EvictionGuard:
    """Prevents an array's eviction for as long as this object is alive."""


class GuardedArrays(list[Any]):
    """Prevents the eviction of the arrays in the list for as long as the list is alive."""

    guards: list[EvictionGuard]


class Handle:
    """Owns the only strong reference to an evictable array. All its future users share it."""

    __slots__ = (
        *("__weakref__", "array_id", "backend", "data", "entry", "guard", "intermediates"),
        *("is_candidate", "size", "swap_in", "swap_out", "value"),
    )

    def __init__(self, backend: Backend, data: Any, size: int) -> None:
        self.backend, self.data, self.size = backend, data, size  # `data` is None while evicted.
        self.entry: Entry | None = None
        self.guard: Callable[[], EvictionGuard | None] = dead_ref
        self.swap_out: Move | None = None  # Its result is the array's up-to-date copy in a tier.
        self.swap_in: Move | None = None
        self.array_id: int | None = None  # Identifies the array in LMS's plan.
        self.value: Any = None  # DTR's `Value`.
        self.is_candidate = False  # Whether DTR lists the array as a candidate for eviction.
        self.intermediates: list[Handle] = []  # Inputs that DTR keeps to recompute it cheaply.

    @property
    def is_idle(self) -> bool:
        """Return whether the array is in memory, and nothing is known to be using it."""
        return not (self.data is None or self.guard() or self.backend.has_users(self.data))

    def prevent_eviction(self) -> EvictionGuard:
        guard = self.guard()
        if guard is None:
            self.guard = weakref.ref(guard := EvictionGuard())
        return guard
