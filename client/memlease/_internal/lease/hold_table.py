"""The client's record of a lease's holds, with the descriptors that a restarted daemon needs.

The table is native because PyTorch's hooks take and release holds without the GIL. A hold is
removed from the table before its release is sent.
"""

from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from memlease._internal import native
from memlease_common.v1.lease_pb2 import ReleasedHold, Statement
from memlease_common.v1.memory_pb2 import ReleaseRequest

COUNTER_PAGE = 0  # The counter page's descriptor is stored under this in place of a hold's id.
_MAX_CANCELLATIONS = 64


class HoldRelease(NamedTuple):
    """A hold to release or, with a `size`, that many bytes of a budget."""

    hold_id: int
    size: int = 0
    direct: bool = False  # The daemon must destroy the memory, and not cache it.


class HoldTable(native.Lease):
    def __init__(self) -> None:
        super().__init__()
        self.in_flight: set[int] = set()  # The request ids of the calls that are under way.
        self.cancellations: deque[ReleaseRequest] = deque(maxlen=_MAX_CANCELLATIONS)

    def record(self, method: str, request: Any, response: Any, fds: list[int]) -> list[int]:
        """Record the holds that a call has granted and released, and return the new ones."""
        granted: list[int] = []
        mapped: Iterable[int] = ()  # The hold that each descriptor belongs to.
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
            self.forget(each.id for each in request.release)
        elif hold_id := getattr(response, "hold_id", 0):
            granted = [hold_id]
            self.forget([getattr(request, "replaces_hold_id", 0) or -1])
            if fds and not response.swap_file_path:  # This is the only copy of a region.
                self.keep(hold_id, fds[0], essential=True)
        else:
            return granted
        granted = [hold_id for hold_id in granted if hold_id]
        for hold_id in granted:
            self.add(hold_id, 0)
        for hold_id, fd in zip(mapped, fds, strict=False):
            self.keep(hold_id, fd, essential=False)
        return granted

    def forget(self, hold_ids: Iterable[int]) -> None:
        for hold_id in hold_ids:
            self.remove(hold_id, 0)

    def release(self, holds: Iterable[HoldRelease]) -> list[ReleasedHold]:
        """Remove the holds, and return the releases in a form that is safe to send twice."""
        return [
            ReleasedHold(id=hold_id, kept_bytes=self.remove(hold_id, size), direct=direct)
            for hold_id, size, direct in holds
        ]

    def missed_releases(self, statement: Statement) -> list[ReleaseRequest]:
        """Return the releases and cancellations that the last daemon may not have recorded.

        A statement lists neither drafts nor what is in transit, so the cancellations are resent.
        """
        missed = ReleaseRequest()
        for hold in statement.holds:
            if hold.request_id not in self.in_flight:
                size = self.size_of(hold.id)
                if size is None or size < hold.size_bytes:
                    missed.holds.add(id=hold.id, kept_bytes=size or 0)
        return [missed, *(self.cancellations.copy() if statement.last else ())]
