"""One rank's seat on a page, and everything that can become of it while it waits."""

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
        # The longest wait outside Python, which a signal may not end, and no greenlet can.
        self.slice = 0 if under_gevent() else POLL_SECONDS
        self.relayed = bool(label.coordinator)
        self.admitted = not self.relayed
        self.refusal: Failure | None = None
        self._relay: subprocess.Popen[bytes] | None = None  # If this rank started it.
        self._path = page_files.path_of(directory, label)
        self.page, self._first = page_files.join(self._path, label, rank)
        self.state = self.page.state

    def join(self) -> None:
        """Hears whether the coordinator takes this rank, unless the coordinator is not up yet."""
        self.state.set_status(self.rank, Status.JOINING)
        if self._first:
            arguments, fds = [str(self._path), str(self.page.fd)], [self.page.fd]
            with explained("start this node's relay"):
                self._relay = runtime.start_server(_RELAY, arguments, pass_fds=fds)
        deadline = time.monotonic() + runtime.daemon_timeout()
        while self.state.status(self.page.relay) != Status.UNHEARD and time.monotonic() < deadline:
            if self._look_for_admission(POLL_SECONDS) != PENDING:
                return

    def meet(self, call: int, seconds: float, data: bytes | None = None) -> None:
        deadline = time.monotonic() + seconds
        if not self.admitted:
            self._await_admission(deadline)
        if data is not None:
            payloads = Payloads(by_rank={self.rank: data})
            self.page.put_payloads(self.rank, self.state.generation(), payloads)
        self.finish(self.state.arrive(call, 0), call, deadline)

    def finish(self, outcome: int, call: int, deadline: float) -> None:
        """Waits out the round that this rank has entered, and raises if it fails."""
        if outcome == PENDING:
            outcome = self._wait(deadline)
        if outcome == PENDING:
            outcome = self._give_up()
        if outcome == MISMATCH:
            generation, first = self.state.generation(), self.state.call()
            self._fail(protocol.mismatch(self.page.name, generation, [self.rank], call, first))
        elif outcome == DEATH:
            self._report_deaths()
            outcome = self.state.wait(0)  # The round may have ended just before the death.
        if outcome != RELEASED:
            raise self.error()

    def results(self, ranks: range) -> list[bytes]:
        """Of the last round."""
        entries = [self.page.relay] if self.relayed else ranks
        found = self.page.payloads(entries, self.state.generation() - 1)
        return [found[rank] for rank in ranks]

    def error(self) -> Error:
        failure = self.refusal or self.page.failure()
        return protocol.as_error(failure) if failure else Error("the group's page is damaged")

    def fail(self, why: str) -> None:
        self._report_deaths()
        self._fail(protocol.failure(self.page.name, why, [self.rank]))

    def leave(self, why: str) -> None:
        """It never blocks, so a finaliser may call it."""
        if self.state.inherited() or self._heed_refusal():
            return
        self.fail(why)
        self.state.leave(False)
        page_files.remove_if_over(self._path)

    def await_relay(self) -> None:
        """Until it has told the coordinator of the break, and has cleaned up there."""
        deadline = time.monotonic() + BARRIER_GRACE
        while self.relayed and not self.refusal and time.monotonic() < deadline:
            if not any(
                entry == self.page.relay and alive for entry, alive, *_ in self.state.entries()
            ):
                return
            time.sleep(0.01)

    def _wait(self, deadline: float) -> int:
        # Any other thread has nothing to come back for, and a thousand that do would fill a core.
        interruptible = this_thread.task or current_thread() is main_thread()
        longest = self.slice if interruptible or not self.slice else math.inf
        while True:
            left = deadline - time.monotonic()
            if (outcome := self.state.wait(min(left, longest))) != PENDING or left <= 0:
                return outcome
            self._let_others_run()

    def _let_others_run(self) -> None:
        raise_if_cancelled()
        if not self.slice:
            time.sleep(_GEVENT_PAUSE)

    def _give_up(self) -> int:
        generation = self.state.generation()
        if self.relayed:  # Only the coordinator knows who is missing.
            self.state.set_status(self.rank, Status.OVERDUE)
            outcome = self._wait(time.monotonic() + BARRIER_GRACE)
            self.state.set_status(self.rank, Status.ADMITTED)
            if outcome == PENDING:
                self._fail_unheard(generation)
        elif waiting := self.page.waiting(generation):
            waited = time.monotonic() - min(waiting.values())
            missing = self.page.absent(waiting)
            if self.rank in waiting and missing:
                why = protocol.timeout_reason(self.rank, generation, waited, missing)
                self._fail(protocol.failure(self.page.name, why, missing), generation)
            elif self.rank in waiting and self._wait(time.monotonic() + BARRIER_GRACE) == PENDING:
                last = max(waiting, key=waiting.__getitem__)
                why = f"rank {last} stopped in the act of entering round {generation}"
                self._fail(protocol.failure(self.page.name, why, [last]), generation)
        return self.state.wait(0)

    def _await_admission(self, deadline: float) -> None:
        while (left := deadline - time.monotonic()) > 0:
            if self._look_for_admission(min(left, POLL_SECONDS)) != PENDING:
                break
        if self._look_for_admission(0) == PENDING:
            self._fail_unheard(0)
        if not self.admitted:
            raise self.error()

    def _look_for_admission(self, seconds: float) -> int:
        self._let_others_run()
        wakeups = self.state.wakeup_count()
        if self._heed_refusal():
            raise self.error()
        if self.state.status(self.rank) == Status.ADMITTED:
            self.admitted = True
            return RELEASED
        self._report_deaths()
        if self._relay and self._relay.returncode:
            self.fail("this node's relay did not start: see its error output")
        if self.state.broken_by() is not None:
            return BROKEN
        self.state.pause(wakeups, min(seconds, self.slice))
        return PENDING

    def _heed_refusal(self) -> bool:
        if not self.refusal and self.state.status(self.rank) == Status.REFUSED:
            self.refusal = self.page.refusal(self.rank)
            page_files.vacate(self._path, self.page)
        return self.refusal is not None

    def _fail_unheard(self, generation: int) -> None:
        why = (
            f"rank {self.rank} gave up on round {generation}, "
            f"and the coordinator {self.page.label.coordinator} does not answer"
        )
        if trouble := self.page.trouble():
            why += f" ({trouble})"
        missing = [rank for rank in self.page.missing(generation) if rank != self.rank]
        self._fail(protocol.failure(self.page.name, why, missing), generation)

    def _report_deaths(self) -> None:
        if deaths := self.page.deaths():
            self._fail(deaths)

    def _fail(self, failure: Failure, generation: int | None = None) -> None:
        self.page.fail(self.rank, failure, generation)
