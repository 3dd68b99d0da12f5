"""A group's page: the file through which the ranks of one node synchronise.

The file has a label, the shared state that common/native/page.hpp describes, and a few slots for
each entry. Each rank has an entry, and so does the relay. A slot holds one message and has one
writer. The slots are sparse and are never mapped, so that a full disk is an error and not a SIGBUS.
"""

import contextlib
import enum
import os
import struct
import time
from collections.abc import Iterable, Iterator
from typing import Self, TypeVar

from google.protobuf.message import DecodeError, Message

from memlease_common.errors import Error, explained
from memlease_common.groups import protocol
from memlease_common.groups.futex import LABEL_BYTES, PageState, span
from memlease_common.signals import suppress
from memlease_common.v1.group_pb2 import Failure, GroupStats, Payloads, Stall
from memlease_common.wire import MAX_RANKS

M = TypeVar("M", bound=Message)

_LENGTH = struct.Struct("I")
_PROCESS = struct.Struct("Qi")  # A PID namespace, and a pid there.
_SLOT_BYTES = 256 << 10  # Room for a payload, or for a list of all ranks.
_RESULT_BYTES = 2 * protocol.MAX_GATHERED
# An entry's slots. Even and odd rounds each have a payload slot, since a rank can be a round ahead.
_FAILURE, _NOTICE, _PID, _EVEN, _ODD = _SLOTS = range(5)


class Status(enum.IntEnum):
    """The status of an entry in a group that has a relay."""

    NONE = 0
    JOINING = 1
    REFUSED = 2  # The relay has written the reason in this entry's notice slot.
    ADMITTED = 3
    OVERDUE = 4  # The rank's timeout has passed, and it waits for the coordinator's decision.
    UNREACHABLE = 5  # Only for the relay's entry: the coordinator has not answered yet.


class Page:
    """An open page, which owns `fd`. `label` has the group's name, size and coordinator."""

    def __init__(self, fd: int, label: GroupStats, state: PageState) -> None:
        self.fd, self.label, self.state = fd, label, state
        self.name, self.size = label.name, label.size
        self.relay = label.size  # The index of the relay's entry.

    def __del__(self) -> None:
        if os is not None:
            os.close(self.fd)

    @classmethod
    def create(cls, fd: int, label: GroupStats) -> None:
        os.posix_fallocate(fd, 0, span(label.size))
        _write(fd, 0, label)

    @classmethod
    def open(cls, fd: int, *, live: bool) -> Self | None:
        """Open a page, or return None if it is incomplete. Unless `live`, read a snapshot."""
        label = _read(fd, 0, LABEL_BYTES, GroupStats)
        if not 0 < label.size <= MAX_RANKS or os.fstat(fd).st_size < span(label.size):
            return None
        if live:
            state = PageState(fd, label.size, bool(label.coordinator))
        else:
            state = PageState(os.pread(fd, span(label.size), 0), label.size)
        return cls(os.dup(fd), label, state)

    def record_pid(self, rank: int) -> None:
        """Record this process's pid in a rank's entry, so that a report of a stall can name it."""
        with suppress(OSError):
            process = _PROCESS.pack(_pid_namespace(), os.getpid())
            os.pwrite(self.fd, process, self._slot_range(rank, _PID)[0])

    def pids(self, ranks: Iterable[int]) -> Iterator[int]:
        """Yield the pids of the ranks, except for ranks in another PID namespace."""
        with suppress(OSError):
            ours = _pid_namespace()
            for rank in ranks:
                process = os.pread(self.fd, _PROCESS.size, self._slot_range(rank, _PID)[0])
                namespace, pid = _PROCESS.unpack(process.ljust(_PROCESS.size, b"\0"))
                if namespace == ours:
                    yield pid

    def is_abandoned(self) -> bool:
        """Return whether the page has no live rank."""
        return not any(alive for entry, alive, *_ in self.state.entries() if entry != self.relay)

    def fail(self, entry: int, failure: Failure, generation: int | None = None) -> None:
        """Break the group, unless it is broken, or the round `generation` is over."""
        if self.state.broken_by() is None:
            # The group must break even if the reason cannot be written.
            with contextlib.suppress(Error):
                self._put(entry, _FAILURE, failure)
            self.state.fail(entry, generation)

    def deaths(self) -> Failure | None:
        entries = self.state.entries()
        dead = [entry for entry, alive, *_ in entries if not alive]
        if ranks := [entry for entry in dead if entry != self.relay]:
            return protocol.failure(self.name, f"{protocol.ranks_text(ranks)} died", ranks)
        if dead:
            why = "this node's relay has died: see its error output"
            return protocol.failure(self.name, why, self.absent(entry for entry, *_ in entries))
        return None

    def failure(self) -> Failure | None:
        if (broken_by := self.state.broken_by()) is None:
            return None
        failure = self._get(broken_by, _FAILURE, Failure)
        if failure.message:
            return failure
        return protocol.failure(self.name, "the runtime directory is full", ())

    def waiting(self, generation: int) -> dict[int, float]:
        """Return the time at which each of this node's ranks arrived in that round."""
        return {
            entry: since
            for entry, _, _, entered, since in self.state.entries()
            if entered > generation and entry != self.relay
        }

    def absent(self, ranks: Iterable[int]) -> list[int]:
        return sorted(set(range(self.size)).difference(ranks))

    def missing(self, generation: int) -> list[int]:
        """Return the ranks that are not known to have arrived."""
        absent = self.absent(self.waiting(generation))
        stall = self._get(self.relay, _NOTICE, Stall)
        if stall.generation != generation or not stall.missing_ranks:
            return absent
        unconfirmed = {*stall.missing_ranks, *(entry for entry, *_ in self.state.entries())}
        return [rank for rank in absent if rank in unconfirmed]

    def stats(self) -> GroupStats:
        stats, generation = GroupStats(), self.state.generation()
        stats.CopyFrom(self.label)
        stats.generation, stats.uid = generation, os.fstat(self.fd).st_uid
        stats.local_ranks.extend(entry for entry, *_ in self.state.entries() if entry != self.relay)
        if failure := self.failure() or self.deaths():
            stats.failure = failure.message
            stats.missing_ranks.extend(failure.missing_ranks)
        elif waiting := self.waiting(generation):
            stats.missing_ranks.extend(self.missing(generation))
            here = {*stats.missing_ranks} & {*stats.local_ranks}
            stats.missing_pids.extend(self.pids(sorted(here)))
            stats.waiting_ranks.extend(self.absent(stats.missing_ranks))
            stats.waited_seconds = max(time.monotonic() - min(waiting.values()), 0)
        return stats

    def put_payloads(self, entry: int, generation: int, payloads: Payloads) -> None:
        self._put(entry, _EVEN + generation % 2, payloads)

    def payloads(self, entries: Iterable[int], generation: int) -> dict[int, bytes]:
        found: dict[int, bytes] = {}
        for entry in entries:
            found.update(self._get(entry, _EVEN + generation % 2, Payloads).by_rank)
        return found

    def put_stall(self, stall: Stall) -> None:
        self._put(self.relay, _NOTICE, stall)

    def mark_unreachable(self, text: str) -> None:
        """Record why the coordinator is unreachable, in a slot that no payload needs yet."""
        self._put(self.relay, _EVEN, Failure(message=text))
        self.state.set_status(self.relay, Status.UNREACHABLE)

    def unreachable_reason(self) -> str:
        unreachable = self.state.status(self.relay) == Status.UNREACHABLE
        return self._get(self.relay, _EVEN, Failure).message if unreachable else ""

    def refuse(self, rank: int, refusal: Failure) -> None:
        self._put(rank, _NOTICE, refusal)
        self.state.set_status(rank, Status.REFUSED)

    def refusal(self, rank: int) -> Failure:
        return self._get(rank, _NOTICE, Failure)

    def _put(self, entry: int, slot: int, message: Message) -> None:
        with explained("write to the group's page in the runtime directory"):
            _write(self.fd, self._slot_range(entry, slot)[0], message)

    def _get(self, entry: int, slot: int, kind: type[M]) -> M:
        return _read(self.fd, *self._slot_range(entry, slot), kind)

    def _slot_range(self, entry: int, slot: int) -> tuple[int, int]:
        """Return a slot's offset and size. The relay's slots hold the payloads of all ranks."""
        offset = span(self.size) + (len(_SLOTS) * entry + slot) * _SLOT_BYTES
        if entry == self.relay and slot >= _EVEN:
            return offset + (slot - _EVEN) * _RESULT_BYTES, _RESULT_BYTES
        return offset, _SLOT_BYTES


def _pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def _write(fd: int, offset: int, message: Message) -> None:
    body = message.SerializeToString()
    rest = memoryview(_LENGTH.pack(len(body)) + body)
    while rest:
        done = os.pwrite(fd, rest, offset)
        rest, offset = rest[done:], offset + done


def _read(fd: int, offset: int, room: int, kind: type[M]) -> M:
    """Read a message. It is empty if none was written, or if it is still being written."""
    (length,) = _LENGTH.unpack(os.pread(fd, _LENGTH.size, offset).ljust(_LENGTH.size, b"\0"))
    try:
        return kind.FromString(os.pread(fd, min(length, room), offset + _LENGTH.size))
    except DecodeError:
        return kind()
