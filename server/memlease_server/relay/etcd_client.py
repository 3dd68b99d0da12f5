"""Coordinates a group through etcd, with the same messages as an mm_server's streams.

The node that creates the key /memlease/groups/NAME is the leader. It runs the `Coordinator`, and
puts the responses in that key. Every other node puts its requests in NAME/LEADER/OWN, where LEADER
and OWN are the ids of the two nodes' etcd leases. A watch sees every value, so a key acts as a
queue.

Each key is attached to its node's lease, so a lost node shows as a deletion and leaves nothing
behind. The leader adds no risk, because the loss of any node breaks the group anyway.
"""

import contextlib
import queue
import threading
import time
import urllib.parse
from collections.abc import Collection, Iterator

from google.protobuf.message import DecodeError

from memlease_common.errors import DaemonUnavailableError, Error, InvalidArgumentError
from memlease_common.groups import protocol
from memlease_common.v1.group_pb2 import Letter, MeetRequest, MeetResponse, Notice
from memlease_common.wire import BARRIER_GRACE
from memlease_server.core.coordinator import Coordinator
from memlease_server.relay.etcd_lease import EtcdLease

_PREFIX = "/memlease/groups/"
_TICK = 0.1


class EtcdClient:
    def __init__(self, coordinator: str, join: MeetRequest) -> None:
        self._etcd, self._join = EtcdLease(coordinator), join
        self._key = _PREFIX + urllib.parse.quote(join.join.name, safe="")
        # Each request with its node's lease, or 0 for this node. None means that the node has gone.
        self._requests: queue.SimpleQueue[tuple[int, MeetRequest | None]] = queue.SimpleQueue()
        self._drained = threading.Event()
        self._drained.set()
        self.send(join)

    def send(self, request: MeetRequest) -> None:
        self._requests.put((0, request))

    def responses(self) -> Iterator[MeetResponse]:
        self._etcd.start()
        leader, revision = self._etcd.create_if_absent(self._key)
        self._drained.clear()
        if leader == self._etcd.lease:
            yield from self._lead(revision)
        else:
            yield from self._follow(leader, revision)
        raise DaemonUnavailableError("the group that had this name has just broken")

    def close(self) -> None:
        self._requests.put((0, None))
        # Ranks that have left a round may close at once, while others have yet to hear of it.
        self._drained.wait(10 * BARRIER_GRACE)
        self._etcd.close()

    def _follow(self, leader: int, revision: int) -> Iterator[MeetResponse]:
        own_key = f"{self._key}/{leader}/{self._etcd.lease}"
        threading.Thread(target=self._put_requests, args=[own_key], daemon=True).start()
        notice = Notice()
        for _, value in self._etcd.watch(self._key, revision):
            if value is None:
                self._etcd.put(own_key, b"")  # If etcd has refused the leader, this raises why.
                lost = protocol.lost(self._join.join.name, notice.leading_ranks)
                yield MeetResponse(failure=lost)
                return
            with contextlib.suppress(DecodeError):
                notice = Notice.FromString(value)
                yield from self._own_responses(notice)

    def _own_responses(self, notice: Notice) -> Iterator[MeetResponse]:
        return (each.response for each in notice.letters if each.lease in (0, self._etcd.lease))

    def _put_requests(self, key: str) -> None:
        with contextlib.suppress(Error):  # The watch raises it too.
            while (request := self._requests.get()[1]) is not None:
                self._etcd.put(key, request.SerializeToString())
        self._drained.set()

    def _lead(self, revision: int) -> Iterator[MeetResponse]:
        own, letters = self._etcd.lease, list[Letter]()

        def send(to: int | None, response: MeetResponse) -> None:
            letters.append(Letter(response=response, lease=to))

        group = Coordinator[int](self._join.join, send)
        threading.Thread(target=self._watch_requests, args=[revision], daemon=True).start()
        try:
            while not group.broken:
                for node, request in self._backlog():
                    _deliver(group, node or own, request)
                    if not node and request is None and not group.broken:
                        return
                group.tick(time.monotonic())
                for notice in notices(letters, group.nodes.get(own, ())):
                    # Write first, so that no local rank is ahead of etcd.
                    self._etcd.put(self._key, notice.SerializeToString())
                    yield from self._own_responses(notice)
                letters.clear()
                self._etcd.check()
        finally:
            self._drained.set()

    def _backlog(self) -> Iterator[tuple[int, MeetRequest | None]]:
        """Take all waiting requests, since a notice for each would cost quadratic time."""
        with contextlib.suppress(queue.Empty):
            for _ in range(max(self._requests.qsize(), 1)):
                yield self._requests.get(timeout=_TICK)

    def _watch_requests(self, revision: int) -> None:
        with contextlib.suppress(Error):  # The leader checks for it.
            for key, value in self._etcd.watch(f"{self._key}/{self._etcd.lease}/", revision):
                with contextlib.suppress(DecodeError, ValueError):
                    request = None if value is None else MeetRequest.FromString(value)
                    self._requests.put((int(key.rpartition("/")[2]), request))


def notices(letters: list[Letter], leading_ranks: Collection[int]) -> Iterator[Notice]:
    """Pack responses into as few notices as etcd's size limit allows."""
    batch, room = list[Letter](), protocol.MAX_BATCH
    for letter in letters:
        if batch and letter.ByteSize() > room:
            yield Notice(letters=batch, leading_ranks=leading_ranks)
            batch, room = [], protocol.MAX_BATCH
        batch.append(letter)
        room -= letter.ByteSize()
    if batch:
        yield Notice(letters=batch, leading_ranks=leading_ranks)


def _deliver(group: Coordinator[int], node: int, request: MeetRequest | None) -> None:
    with contextlib.suppress(InvalidArgumentError):
        if request is not None:
            group.receive(node, request, time.monotonic())
            return
    group.lose(node)
