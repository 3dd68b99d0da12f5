"""The process that speaks for one node's ranks of one group.

The node's first rank starts it, and it ends with the group. It is a process so that no rank has
gRPC or a socket to carry across a fork, and so that it can report a rank that has died or holds
the GIL. `node` watches the page. `mm_uplink` and `etcd_uplink` are its two ways to a coordinator.
"""

from collections.abc import Iterator
from typing import Protocol

from memlease.v1.group_pb2 import MeetRequest, MeetResponse


class Uplink(Protocol):
    """One attempt to take part, which begins with the Join that it is made with."""

    def send(self, request: MeetRequest) -> None:
        """Never blocks."""

    def responses(self) -> Iterator[MeetResponse]:
        """Raises `DaemonUnavailableError` when the coordinator is lost."""

    def close(self) -> None:
        """Waits a short while for what has been sent to arrive."""
