"""A dictionary of weak references that is safe with threads and signal handlers."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from memlease_common.signals import finaliser

T = TypeVar("T")


class Registry(weakref.WeakValueDictionary[object, T]):
    _remove: Callable[[Any], None]  # The base class's callback.

    def __init__(self) -> None:
        super().__init__()
        self._remove = finaliser(self._remove)

    def alive(self) -> list[T]:
        """Return the live objects. Unlike iterating, this is safe against other threads."""
        return [thing for reference in self.valuerefs() if (thing := reference()) is not None]
