"""What a lease holds, with the descriptors that bring its memory back to a restarted daemon.

No lock guards it. Each change is one step of a dict, and a hold is struck before it is released.
"""

import contextlib
import os
import resource
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from memlease.v1.lease_pb2 import ReleasedHold, StatedHold

COUNTER_PAGE = 0  # In place of a hold's id.
_SHARE = 4  # A process keeps a descriptor only while it has less than a quarter of its limit.

_all_kept: set[int] = set()


class GivenUp(NamedTuple):
    """A hold to release or, with a `size`, that much of a budget."""

    hold_id: int
    size: int = 0
    direct: bool = False


class Ledger:
    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}  # By hold. Zero for all but a heap's.
        self._fds: dict[int, int] = {}

    def enter(self, method: str, request: Any, response: Any, fds: list[int]) -> list[int]:
        """Notes what a call granted and took back, and gives the new holds."""
        granted: list[int] = []
        mapped: Iterable[int] = ()  # The hold of each descriptor.
        if method == "Allocate":
            self._sizes |= {segment.hold_id: segment.size_bytes for segment in response.segments}
            mapped = granted = [segment.hold_id for segment in response.segments]
        elif method in ("CreateBuffer", "OpenBuffer"):
            view = response.view
            mapped = [view.segment.hold_id]
            granted = [view.hold_id, *mapped, getattr(response, "claim_hold_id", 0)]
        elif method == "ExportSegments":
            mapped = request.hold_ids
        elif method == "PublishBuffer":
            self.strike(each.id for each in request.release)
        elif hold_id := getattr(response, "hold_id", 0):
            granted = [hold_id]
            self.strike([getattr(request, "replaces_hold_id", 0) or -1])
            if fds and not response.swap_file_path:  # The only copy of a region.
                self.keep(hold_id, fds[0])
        granted = [hold_id for hold_id in granted if hold_id]
        for hold_id in granted:
            self._sizes.setdefault(hold_id, 0)
        for hold_id, fd in zip(mapped, fds, strict=False):
            if len(_all_kept) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _SHARE:
                self.keep(hold_id, fd)
        return granted

    def keep(self, hold_id: int, fd: int) -> None:
        if hold_id not in self._fds:
            with contextlib.suppress(OSError):
                self._fds[hold_id] = kept = os.dup(fd)
                _all_kept.add(kept)

    def strike(self, hold_ids: Iterable[int]) -> None:
        for hold_id in hold_ids:
            self._sizes.pop(hold_id, None)
            if (fd := self._fds.pop(hold_id, None)) is not None:
                _all_kept.discard(fd)
                os.close(fd)

    def give_up(self, holds: Iterable[GivenUp]) -> list[ReleasedHold]:
        """Strikes them, and says the same in a way that is safe to repeat."""
        said = []
        for hold_id, size, direct in holds:
            kept = 0
            if size and hold_id in self._sizes:
                self._sizes[hold_id] = kept = self._sizes[hold_id] - size
            if kept <= 0:
                self.strike([hold_id])
            said.append(ReleasedHold(id=hold_id, kept_bytes=max(kept, 0), direct=direct))
        return said

    def corrections(self, stated: Iterable[StatedHold]) -> Iterator[ReleasedHold]:
        """The releases that the last daemon never heard, or had no time to record."""
        for hold in stated:
            size = self._sizes.get(hold.id)
            if size is None or size < hold.size_bytes:
                yield ReleasedHold(id=hold.id, kept_bytes=size or 0)

    def descriptor(self, hold_id: int) -> int | None:
        """A new one, for the caller to close."""
        with contextlib.suppress(KeyError, OSError):
            fd = os.dup(self._fds[hold_id])
            if hold_id in self._fds:  # Otherwise the number may have meant another file by then.
                return fd
            os.close(fd)
        return None

    def clear(self) -> None:
        self.strike([*self._sizes, *self._fds])
