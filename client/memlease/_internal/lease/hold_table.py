"""What a lease holds, with the descriptors that bring its memory back to a restarted daemon.

The table is native, since PyTorch's hooks take and release holds without the GIL. A hold is
removed from it before it is released.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from memlease._internal import native
from memlease_common.v1.lease_pb2 import ReleasedHold, StatedHold

COUNTER_PAGE = 0  # In place of a hold's id.


class HoldRelease(NamedTuple):
    """A hold to release or, with a `size`, that much of a budget."""

    hold_id: int
    size: int = 0
    direct: bool = False


class HoldTable(native.Lease):
    def enter(self, method: str, request: Any, response: Any, fds: list[int]) -> list[int]:
        """Notes what a call granted and took back, and gives the new holds."""
        granted: list[int] = []
        mapped: Iterable[int] = ()  # The hold of each descriptor.
        if method == "Allocate":
            for segment in response.segments:
                self.add(segment.hold_id, segment.size_bytes)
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
                self.keep(hold_id, fds[0], essential=True)
        granted = [hold_id for hold_id in granted if hold_id]
        for hold_id in granted:
            self.add(hold_id, 0)
        for hold_id, fd in zip(mapped, fds, strict=False):
            self.keep(hold_id, fd, essential=False)
        return granted

    def strike(self, hold_ids: Iterable[int]) -> None:
        for hold_id in hold_ids:
            self.remove(hold_id, 0)

    def give_up(self, holds: Iterable[HoldRelease]) -> list[ReleasedHold]:
        """Strikes them, and says the same in a way that is safe to repeat."""
        return [
            ReleasedHold(id=hold_id, kept_bytes=self.remove(hold_id, size), direct=direct)
            for hold_id, size, direct in holds
        ]

    def corrections(self, stated: Iterable[StatedHold]) -> Iterator[ReleasedHold]:
        """The releases that the last daemon never heard, or had no time to record."""
        for hold in stated:
            size = self.size_of(hold.id)
            if size is None or size < hold.size_bytes:
                yield ReleasedHold(id=hold.id, kept_bytes=size or 0)
