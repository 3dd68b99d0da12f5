"""Searches /proc for processes that could still receive a buffer that is in transit.

A buffer is in transit when a worker has sent a reference to it, for example through a
multiprocessing queue, and no receiver has opened it yet. A channel here is a pipe or a socket,
named as in /proc/PID/fd.
"""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Iterator

from memlease_common.errors import InvalidArgumentError
from memlease_common.v1 import lease_pb2
from memlease_common.wire import MAX_RECEIVERS
from memlease_server.core import transit
from memlease_server.core.model import MISSING, Buffer, Receivers
from memlease_server.core.node import Node
from memlease_server.engine import Engine
from memlease_server.restart.exits import birth_of, has_exited

_MAX_CHANNEL_LENGTH = 32
_POLL_SECONDS = 1.0
# How many polls in a row must find no receiver before the buffer is released. Polls are counted
# instead of seconds, so that a stall of the daemon does not use up the grace period.
_GRACE_POLLS = 6
_GRACE_POLLS_IF_HIDDEN = 600


def parse(given: lease_pb2.Receivers, sender: int) -> Receivers:
    """Validate the receivers in a request from the process `sender`, and convert them."""
    too_many = max(len(given.channels), len(given.pids)) > MAX_RECEIVERS
    if too_many or any(len(name) > _MAX_CHANNEL_LENGTH for name in given.channels):
        raise InvalidArgumentError(
            f"give up to {MAX_RECEIVERS} pids, and as many channels such as 'pipe:[1234]'"
        )
    if min(given.pids, default=1) < 1:
        raise InvalidArgumentError("a receiver's pid is 1 or more")
    same_pids = given.pids[:1] == [sender]
    processes = tuple((pid, birth_of(pid)) for pid in given.pids[1:]) if same_pids else ()
    # Reading this link needs the same permission as reading the sender's descriptors.
    hidden = not _read_link(f"/proc/{sender}/exe") or bool(given.pids and not same_pids)
    piped = given.piped and bool(given.channels) and not hidden
    return Receivers(tuple(given.channels), processes, piped, hidden)


async def watch(engine: Engine, node: Node) -> None:
    """Poll forever, and release each buffer in transit once no process could receive it."""
    search = _Search()
    misses: dict[tuple[Buffer, Receivers], int] = {}

    async def count(looked_for: set[Receivers], found: set[Receivers]) -> None:
        before = misses.copy()
        misses.clear()
        disconnected = any(lease.disconnected for lease in node.leases.values())
        for buffer in list(node.in_transit):
            receivers, sent = buffer.receivers, transit.sender_of(buffer)
            if not (sent or buffer.orphaned_messages) or (
                buffer.memory.handle is MISSING and not disconnected
            ):
                transit.abandon(node, buffer)
            elif (
                receivers in looked_for and receivers not in found and _depends_on_receivers(buffer)
            ):
                key = buffer, receivers
                misses[key] = before.get(key, 0) + 1
                if misses[key] >= (_GRACE_POLLS_IF_HIDDEN if receivers.hidden else _GRACE_POLLS):
                    transit.abandon(node, buffer)
        engine.commit()

    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if node.in_transit:
            wanted = {
                buffer.receivers for buffer in node.in_transit if _depends_on_receivers(buffer)
            }
            engine.spawn(count(wanted, await asyncio.to_thread(search.find_alive, wanted)))


def _depends_on_receivers(buffer: Buffer) -> bool:
    """Return whether the buffer should be released if no receiver is found.

    While the sender has its lease, it may still hold the message and send it anywhere, unless the
    message is known to be in a pipe.
    """
    if transit.sender_of(buffer):
        return buffer.receivers.piped
    return buffer.orphaned_messages > 0


class _Search:
    """Finds receivers in /proc, and remembers where, so that most polls need no full scan."""

    def __init__(self) -> None:
        # Where each was last found: the path of a descriptor, and the channel that it refers to.
        self._seen: dict[Receivers, tuple[str, str]] = {}

    def find_alive(self, wanted: set[Receivers]) -> set[Receivers]:
        """Return the items of `wanted` that have a running process or an open channel."""
        self._seen = {
            r: at for r, at in self._seen.items() if r in wanted and _read_link(at[0]) == at[1]
        }
        named = {r for r in wanted if not all(has_exited(*process) for process in r.processes)}
        self._scan(r for r in wanted - named if r not in self._seen)
        return named | self._seen.keys()

    def _scan(self, wanted: Iterable[Receivers]) -> None:
        by_channel: dict[str, list[Receivers]] = {}
        remaining = {each for each in wanted if each.channels}
        for receivers in remaining:
            for channel in receivers.channels:
                by_channel.setdefault(channel, []).append(receivers)
        for pid, path in _descriptors() if remaining else ():
            for receivers in by_channel.get(channel := _read_link(path), ()):
                # A sender that has closed its client still has all its channels open, so it does
                # not count as a receiver unless the message is in a pipe.
                if receivers.piped or pid != receivers.sender:
                    self._seen[receivers] = path, channel
                    remaining.discard(receivers)
            if not remaining:
                return


def _descriptors() -> Iterator[tuple[int, str]]:
    """Yield the pid and path of each visible descriptor of other processes, highest pid first."""
    pids = [int(name) for name in _list_dir("/proc") if name.isdigit()]
    for pid in sorted(pids, reverse=True):
        if pid != os.getpid():
            yield from ((pid, f"/proc/{pid}/fd/{fd}") for fd in _list_dir(f"/proc/{pid}/fd"))


def _list_dir(path: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(path)
    return []


def _read_link(path: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(path)
    return ""
