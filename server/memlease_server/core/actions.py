"""The I/O that the core can request. The engine performs each action with a back end."""

from dataclasses import dataclass
from typing import Any

from memlease_server.core.model import Backing, Extent, Lease, Pool, Segment
from memlease_server.core.scheduler import Action


@dataclass
class Create(Action[list[Any]]):
    """Create the memory of all of the segments or of none, and return their handles."""

    pool: Pool
    backing: Backing
    segments: list[Segment]

    @property
    def sizes(self) -> list[int]:
        return [segment.size for segment in self.segments]


@dataclass
class CheckRoom(Action[None]):
    """Raise `OutOfMemoryError` unless a GPU's driver has this many bytes free."""

    pool: Pool
    size: int


@dataclass
class Destroy(Action[None]):
    segment: Segment


@dataclass
class Export(Action[bytes]):
    """Add a descriptor to `into`. For a legacy segment, return its IPC handle instead."""

    segment: Segment
    writable: bool
    into: list[int]


@dataclass
class Clear(Action[None]):
    segment: Segment
    start: int = 0


@dataclass
class Pin(Action[None]):
    segment: Segment


@dataclass
class Copy(Action[None]):
    """Copy `size` bytes. Either end may be a list of GPU extents, taken end to end."""

    source: Segment | list[Extent]
    target: Segment | list[Extent]
    size: int
    copied: int = 0  # The engine updates this while the copy runs.


@dataclass
class Verify(Action[None]):
    """Raise unless a swap file is still there, with the header for `size` bytes."""

    segment: Segment
    size: int


@dataclass
class Write(Action[None]):
    segment: Segment
    offset: int
    data: bytes


@dataclass
class Read(Action[bytes]):
    segment: Segment
    offset: int
    size: int


@dataclass
class SendReclaim(Action[None]):
    """Send a reclaim request to a lease's client."""

    lease: Lease
    reclaim_id: int
    heap_bytes: dict[Pool, int]
    hold_ids: list[int]
