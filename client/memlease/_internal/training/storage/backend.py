"""The interface that each framework's adapter implements for its arrays."""

from typing import Any, Protocol

HOST = -1  # Devices are identified by ordinal here, as they are in the frameworks.


class Backend(Protocol):
    """Reads and allocates one framework's arrays on one device, as plain bytes."""

    def has_users(self, data: Any) -> bool:
        """Return whether the framework has a tensor or a view that uses the array."""

    def watch(self, data: Any) -> None:
        """Start to watch for writes to an array whose address no other code has."""

    def is_exposed(self, data: Any) -> bool:
        """Return whether other code may have written to the array since `watch`, or still may."""

    def stream_handle(self) -> int:
        """Return the CUDA stream on which the arrays are computed."""

    def fingerprint(self, data: Any) -> Any: ...

    def matches(self, data: Any, fingerprint: Any) -> bool: ...

    def address(self, data: Any) -> int: ...

    def size(self, data: Any) -> int: ...

    def empty(self, size: int) -> Any: ...

    def clone(self, data: Any) -> Any: ...
