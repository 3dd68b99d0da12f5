"""One rank's side of the protocol on a group's page: joining, waiting, failing and leaving."""

import math
import time
from pathlib import Path
from threading import current_thread, main_thread
from typing import TYPE_CHECKING

from memlease_common import runtime
from memlease_common.errors import Error, explained
from memlease_common.groups import page_files, protocol
from memlease_common.groups.futex import BROKEN, DEATH, MISMATCH, PENDING, RELEASED
from memlease_common.groups.page import Status
from memlease_common.groups.protocol import BARRIER
from memlease_common.tasks import POLL_SECONDS, raise_if_cancelled, this_thread, under_gevent
from memlease_common.v1.group_pb2 import Failure, GroupStats, Payloads
from memlease_common.wire import BARRIER_GRACE

if TYPE_CHECKING:
    import subprocess

_GEVENT_PAUSE = 0.001
_RELAY = "memlease_server.relay"


class Member:
    def __init__(self, directory: Path, label: GroupStats, rank: int) -> None:
        self.rank = rank
        # The longest single wait in native code, where neither signal handlers nor greenlets run.
        self._max_wait = 0 if under_gevent() else POLL_SECONDS
        self.has_relay = bool(label.coordinator)
        self.admitted = not self.has_relay
        self.refusal: Failure | None = None
        self._relay: subprocess.Popen[bytes] | None = None  # Set in the rank that started it.
        self._path = page_files.path_of(directory, label)
        self.page, self._created_page = page_files.join(self._path, label, rank)
        self.state = self.page.state

    def join(self) -> None:
        """Ask the coordinator to admit this rank, and wait for its answer if it is reachable.

        The rank that created the page starts the node's relay.
        """
        self.state.set_status(self.rank, Status.JOINING)
        if self._created_page:
            arguments, fds = [str(self._path), str(self.page.fd)], [self.page.fd]
            with explained("start this node's relay"):
                self._relay = runtime.start_server(_RELAY, arguments, pass_fds=fds)
        deadline = time.monotonic() + runtime.daemon_timeout()
        while (
            self.state.status(self.page.relay) != Status.UNREACHABLE and time.monotonic() < deadline
        ):
            if self._poll_admission(POLL_SECONDS) != PENDING:
                return

    def barrier(self, seconds: float) -> None:
        """Run a round with no payload. Usually one native call both arrives and waits."""
        if not self.admitted or seconds < POLL_SECONDS:
            self.run_round(BARRIER, seconds)
            return
        start = time.monotonic()
        if (outcome := self.state.arrive(BARRIER, self._max_wait)) != RELEASED:
            self._finish_round(outcome, BARRIER, start + seconds)

    def run_round(self, call: int, seconds: float, data: bytes | None = None) -> None:
        deadline = time.monotonic() + seconds
        if not self.admitted:
            self._wait_for_admission(deadline)
        if data is not None:
            payloads = Payloads(by_rank={self.rank: data})
            self.page.put_payloads(self.rank, self.state.generation(), payloads)
        self._finish_round(self.state.arrive(call, 0), call, deadline)

    def results(self, ranks: range) -> list[bytes]:
        """Return the payloads of these ranks in the last completed round."""
        entries = [self.page.relay] if self.has_relay else ranks
        found = self.page.payloads(entries, self.state.generation() - 1)
        return [found[rank] for rank in ranks]

    def error(self) -> Error:
        failure = self.refusal or self.page.failure()
        return protocol.as_error(failure) if failure else Error("the group's page is damaged")

    def fail(self, why: str) -> None:
        self._report_deaths()
        self._fail(protocol.failure(self.page.name, why, [self.rank]))

    def leave(self, why: str) -> None:
        """Break the group and leave the page. It never blocks, so a finaliser may call it."""
        if self.state.inherited() or self._check_refusal():
            return
        self.fail(why)
        self.state.leave(False)
        page_files.remove_if_over(self._path)

    def wait_for_relay_exit(self) -> None:
        """Wait until the relay has reported the failure to the coordinator and cleaned up there."""
        deadline = time.monotonic() + BARRIER_GRACE
        while self.has_relay and not self.refusal and time.monotonic() < deadline:
            if not any(
                entry == self.page.relay and alive for entry, alive, *_ in self.state.entries()
            ):
                return
            time.sleep(0.01)

    def _finish_round(self, outcome: int, call: int, deadline: float) -> None:
        """Wait for the end of the round that this rank has entered, and raise if it fails."""
        if outcome == PENDING:
            outcome = self._wait(deadline)
        if outcome == PENDING:
            outcome = self._time_out()
        if outcome == MISMATCH:
            generation, first = self.state.generation(), self.state.call()
            self._fail(protocol.mismatch(self.page.name, generation, [self.rank], call, first))
        elif outcome == DEATH:
            self._report_deaths()
            outcome = self.state.wait(0)  # The round may have ended just before the death.
        if outcome != RELEASED:
            raise self.error()

    def _wait(self, deadline: float) -> int:
        # Only the main thread and cancellable tasks wake up periodically. Other threads cannot be
        # interrupted, and a thousand polling threads would occupy a whole core.
        interruptible = this_thread.task or current_thread() is main_thread()
        longest = self._max_wait if interruptible or not self._max_wait else math.inf
        while True:
            left = deadline - time.monotonic()
            if (outcome := self.state.wait(min(left, longest))) != PENDING or left <= 0:
                return outcome
            self._yield_between_waits()

    def _yield_between_waits(self) -> None:
        raise_if_cancelled()
        if not self._max_wait:
            time.sleep(_GEVENT_PAUSE)

    def _time_out(self) -> int:
        """Break the group with the missing ranks' numbers, unless the round completes first."""
        generation = self.state.generation()
        if self.has_relay:  # Only the coordinator knows who is missing.
            self.state.set_status(self.rank, Status.OVERDUE)
            outcome = self._wait(time.monotonic() + BARRIER_GRACE)
            self.state.set_status(self.rank, Status.ADMITTED)
            if outcome == PENDING:
                self._fail_unreachable(generation)
        elif waiting := self.page.waiting(generation):
            waited = time.monotonic() - min(waiting.values())
            missing = self.page.absent(waiting)
            if self.rank in waiting and missing:
                why = protocol.timeout_reason(self.rank, generation, waited, missing)
                self._fail(protocol.failure(self.page.name, why, missing), generation)
            elif self.rank in waiting and self._wait(time.monotonic() + BARRIER_GRACE) == PENDING:
                last = max(waiting, key=waiting.__getitem__)
                why = f"rank {last} stopped while it was entering round {generation}"
                self._fail(protocol.failure(self.page.name, why, [last]), generation)
        return self.state.wait(0)

    def _wait_for_admission(self, deadline: float) -> None:
        while (left := deadline - time.monotonic()) > 0:
            if self._poll_admission(min(left, POLL_SECONDS)) != PENDING:
                break
        if self._poll_admission(0) == PENDING:
            self._fail_unreachable(0)
        if not self.admitted:
            raise self.error()

    def _poll_admission(self, seconds: float) -> int:
        self._yield_between_waits()
        wakeups = self.state.wakeup_count()
        if self._check_refusal():
            raise self.error()
        if self.state.status(self.rank) == Status.ADMITTED:
            self.admitted = True
            return RELEASED
        self._report_deaths()
        if self._relay and self._relay.returncode:
            self.fail("this node's relay did not start: see its error output")
        if self.state.broken_by() is not None:
            return BROKEN
        self.state.pause(wakeups, min(seconds, self._max_wait))
        return PENDING

    def _check_refusal(self) -> bool:
        """Return whether the coordinator has refused this rank, and leave the page if so."""
        if not self.refusal and self.state.status(self.rank) == Status.REFUSED:
            self.refusal = self.page.refusal(self.rank)
            self.state.leave(True)  # Vacate the entry, as if this rank had never joined.
            page_files.remove_if_over(self._path)
        return self.refusal is not None

    def _fail_unreachable(self, generation: int) -> None:
        why = (
            f"rank {self.rank} gave up on round {generation}, "
            f"and the coordinator {self.page.label.coordinator} does not answer"
        )
        if reason := self.page.unreachable_reason():
            why += f" ({reason})"
        missing = [rank for rank in self.page.missing(generation) if rank != self.rank]
        self._fail(protocol.failure(self.page.name, why, missing), generation)

    def _report_deaths(self) -> None:
        if deaths := self.page.deaths():
            self._fail(deaths)

    def _fail(self, failure: Failure, generation: int | None = None) -> None:
        self.page.fail(self.rank, failure, generation)
