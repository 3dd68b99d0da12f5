"""Looking in /proc for a process that could receive what is in transit."""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Iterator

from memlease_common.errors import InvalidArgumentError
from memlease_common.v1 import lease_pb2
from memlease_common.wire import MAX_RECEIVERS
from memlease_server.core import transit
from memlease_server.core.model import MISSING, Buffer, Node, Receivers
from memlease_server.engine import Engine
from memlease_server.restart.exits import birth_of, has_exited

_MAX_CHANNEL = 32  # Characters.
_POLL_SECONDS = 1.0
# Polls in a row that find no receiver. They are counted, so that a stall of the daemon's is not.
_GRACE = 6
_GRACE_IF_HIDDEN = 600


def parse(given: lease_pb2.Receivers, sender: int) -> Receivers:
    too_many = max(len(given.channels), len(given.pids)) > MAX_RECEIVERS
    if too_many or any(len(name) > _MAX_CHANNEL for name in given.channels):
        raise InvalidArgumentError(
            f"give up to {MAX_RECEIVERS} pids, and as many channels such as 'pipe:[1234]'"
        )
    if min(given.pids, default=1) < 1:
        raise InvalidArgumentError("a receiver's pid is 1 or more")
    same_pids = given.pids[:1] == [sender]
    processes = tuple((pid, birth_of(pid)) for pid in given.pids[1:]) if same_pids else ()
    # Reading this link takes the same right as reading those of its descriptors.
    hidden = not _link(f"/proc/{sender}/exe") or bool(given.pids and not same_pids)
    piped = given.piped and bool(given.channels) and not hidden
    return Receivers(tuple(given.channels), processes, piped, hidden)


async def watch(engine: Engine, node: Node) -> None:
    """Gives up on each buffer in transit once no process could receive it."""
    search = _Search()
    misses: dict[tuple[Buffer, Receivers], int] = {}

    async def count(looked_for: set[Receivers], found: set[Receivers]) -> None:
        before = misses.copy()
        misses.clear()
        disconnected = any(lease.disconnected for lease in node.leases.values())
        for buffer in list(node.in_transit):
            receivers, sent = buffer.receivers, transit.sender_of(buffer)
            if not (sent or buffer.awaited) or (
                buffer.memory.handle is MISSING and not disconnected
            ):
                transit.give_up(node, buffer)
            elif receivers in looked_for and receivers not in found and _depends_on_them(buffer):
                key = buffer, receivers
                misses[key] = before.get(key, 0) + 1
                if misses[key] >= (_GRACE_IF_HIDDEN if receivers.hidden else _GRACE):
                    transit.give_up(node, buffer)
        engine.commit()

    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if node.in_transit:
            wanted = {buffer.receivers for buffer in node.in_transit if _depends_on_them(buffer)}
            engine.spawn(count(wanted, await asyncio.to_thread(search.living, wanted)))


def _depends_on_them(buffer: Buffer) -> bool:
    """Unless its pipe is known, a message may still be in the hands of a sender that lives."""
    if transit.sender_of(buffer):
        return buffer.receivers.piped
    return buffer.awaited > 0


class _Search:
    def __init__(self) -> None:
        self._seen: dict[Receivers, tuple[str, str]] = {}  # A descriptor's path, and its channel.

    def living(self, wanted: set[Receivers]) -> set[Receivers]:
        self._seen = {
            r: at for r, at in self._seen.items() if r in wanted and _link(at[0]) == at[1]
        }
        named = {r for r in wanted if not all(has_exited(*process) for process in r.processes)}
        self._scan(r for r in wanted - named if r not in self._seen)
        return named | self._seen.keys()

    def _scan(self, wanted: Iterable[Receivers]) -> None:
        by_channel: dict[str, list[Receivers]] = {}
        left = {each for each in wanted if each.channels}
        for receivers in left:
            for channel in receivers.channels:
                by_channel.setdefault(channel, []).append(receivers)
        for pid, path in _descriptors() if left else ():
            for receivers in by_channel.get(channel := _link(path), ()):
                # A sender that has closed its client still has every channel that it named.
                if receivers.piped or pid != receivers.sender:
                    self._seen[receivers] = path, channel
                    left.discard(receivers)
            if not left:
                return


def _descriptors() -> Iterator[tuple[int, str]]:
    """Those of every process that this one may look at, the highest pid first."""
    pids = [int(name) for name in _list("/proc") if name.isdigit()]
    for pid in sorted(pids, reverse=True):
        if pid != os.getpid():
            yield from ((pid, f"/proc/{pid}/fd/{fd}") for fd in _list(f"/proc/{pid}/fd"))


def _list(path: str) -> list[str]:
    with contextlib.suppress(OSError):
        return os.listdir(path)
    return []


def _link(path: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(path)
    return ""
