"""Objects by key, for as long as something else keeps them."""

import weakref
from typing import TypeVar

T = TypeVar("T")


class Registry(weakref.WeakValueDictionary[object, T]):
    def alive(self) -> list[T]:
        """Unlike iterating, this is safe while another thread adds one."""
        return [thing for reference in self.valuerefs() if (thing := reference()) is not None]
