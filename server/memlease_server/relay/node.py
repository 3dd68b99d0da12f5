"""Forwards arrivals from a node's page to the coordinator, and releases in the other direction."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from memlease_common.errors import DaemonUnavailableError, Error
from memlease_common.groups import page_files, protocol
from memlease_common.groups.page import Page, Status
from memlease_common.v1.group_pb2 import (
    Admission,
    Arrival,
    Failure,
    Join,
    MeetRequest,
    MeetResponse,
    Overdue,
    Payloads,
    Release,
)

_POLL_SECONDS = 0.25  # Stragglers and deadlines cause no wakeup.
_STRAGGLER_SECONDS = 0.5  # Then the waiting ranks are reported without the others.
_JOIN_SECONDS = 3.0  # Then the ranks' constructors stop waiting for an answer.
_RETRY_SECONDS = 0.2


class CoordinatorClient(Protocol):
    """One connection to a coordinator. It starts by sending the Join that it was given."""

    def send(self, request: MeetRequest) -> None:
        """Send a request without blocking."""

    def responses(self) -> Iterator[MeetResponse]:
        """Yield responses. A lost connection raises `DaemonUnavailableError`."""

    def close(self) -> None:
        """Close the connection, after a short wait for sent requests to arrive."""


class Relay:
    """The main thread watches the page, and another thread listens to the coordinator."""

    def __init__(
        self, page: Page, path: Path, connect: Callable[[MeetRequest], CoordinatorClient]
    ) -> None:
        self._page, self._state, self._path, self._connect = page, page.state, path, connect
        self._node = page_files.node_of(path)
        self._lock = threading.Lock()
        self._client: CoordinatorClient | None = None
        self._connect_at = 0.0
        self._join_deadline = math.inf
        self._requested: set[int] = set()
        self._admitted: set[int] = set()
        self._reported: set[int] = set()  # In this round.
        self._gathered = Payloads()

    def run(self) -> None:
        """Run until the group breaks, or has no rank on this node."""
        while True:
            wakeups = self._state.wakeup_count()
            with self._lock:
                if self._is_over():
                    client, self._client = self._client, None
                    break
                self._poll_page()
            self._state.pause(wakeups, _POLL_SECONDS)
        if client:
            if failure := self._page.failure():
                client.send(MeetRequest(failure=failure))
            client.close()

    def _is_over(self) -> bool:
        if deaths := self._page.deaths():
            self._page.fail(self._page.relay, deaths)
        if not self._admitted and self._page.is_abandoned():
            page_files.remove_if_over(self._path)  # This does nothing while a rank is joining.
            if not os.fstat(self._page.fd).st_nlink:
                return True
        return self._state.broken_by() is not None

    def _poll_page(self) -> None:
        now, generation = time.monotonic(), self._state.generation()
        entries = self._state.entries()
        joining = {entry for entry, _, status, _, _ in entries if status == Status.JOINING}
        if (new := joining - self._requested) and now >= self._connect_at:
            self._request_join(new, now)
        if self._requested and now >= self._join_deadline:
            self._page.mark_unreachable("")
            self._join_deadline = math.inf

        waiting = {entry: since for entry, _, _, entered, since in entries if entered > generation}
        overdue = [entry for entry, _, status, _, _ in entries if status == Status.OVERDUE]
        overdue = [entry for entry in overdue if entry in waiting]  # Or its round has just ended.
        if unreported := [since for entry, since in waiting.items() if entry not in self._reported]:
            all_here = len(waiting) == len(self._admitted)
            if all_here or overdue or now >= min(unreported) + _STRAGGLER_SECONDS:
                self._report(waiting)
        if overdue:
            self._send(MeetRequest(overdue=Overdue(generation=generation, rank=overdue[0])))

    def _request_join(self, ranks: set[int], now: float) -> None:
        join = Join(name=self._page.name, size=self._page.size, node=self._node, ranks=ranks)
        self._requested |= ranks
        if self._client:
            self._client.send(MeetRequest(join=join))
            return
        if self._state.status(self._page.relay) != Status.UNREACHABLE:
            self._join_deadline = min(self._join_deadline, now + _JOIN_SECONDS)
        self._client = self._connect(MeetRequest(join=join))
        threading.Thread(target=self._listen, args=[self._client], daemon=True).start()

    def _report(self, waiting: dict[int, float], *, answers: bool = False) -> None:
        generation, call, now = self._state.generation(), self._state.call(), time.monotonic()
        ranks = set(waiting) - self._reported
        self._reported |= ranks
        senders = ranks if call == protocol.ALL_GATHER else ranks & {call - protocol.BROADCAST}
        waited = now - min(waiting.values(), default=now)
        batches = list(protocol.batches(self._page.payloads(senders, generation)))
        for batch in batches:
            last = batch is batches[-1]
            arrival = Arrival(
                generation=generation,
                call=call,
                ranks=ranks if last else batch.by_rank,
                payloads=batch,
                answers=answers and last,
                waited_seconds=waited,
            )
            self._send(MeetRequest(arrival=arrival))
            ranks.difference_update(batch.by_rank)

    def _send(self, request: MeetRequest) -> None:
        if self._client:
            self._client.send(request)

    def _listen(self, client: CoordinatorClient) -> None:
        try:
            for response in client.responses():
                with self._lock:
                    self._handle(response)
        except Error as error:
            with self._lock:
                if self._client is not client:
                    return
                if self._admitted:
                    self._lose_coordinator(error)
                    return
                self._handle_join_error(error)
            client.close()

    def _handle(self, response: MeetResponse) -> None:
        kind, generation = response.WhichOneof("kind"), self._state.generation()
        if kind == "admission":
            self._admit(response.admission)
        elif not self._admitted:
            return  # The response is about a group that this node did not join in time.
        elif kind == "failure":
            self._page.fail(self._page.relay, response.failure)
        elif kind == "release" and response.release.generation == generation:
            self._release(response.release)
        elif kind == "stall" and response.stall.generation == generation:
            self._page.put_stall(response.stall)
            if response.stall.roll_call:
                self._report(self._page.waiting(generation), answers=True)

    def _admit(self, admission: Admission) -> None:
        ranks = self._requested.intersection(admission.ranks)
        self._requested -= ranks
        self._join_deadline = math.inf
        self._state.set_status(self._page.relay, Status.NONE)
        if admission.HasField("refusal"):
            for rank in ranks:
                self._page.refuse(rank, admission.refusal)
            return
        self._admitted |= ranks
        self._state.expect(len(self._admitted))
        for rank in ranks:
            self._state.set_status(rank, Status.ADMITTED)

    def _release(self, release: Release) -> None:
        self._gathered.MergeFrom(release.payloads)
        if release.more:
            return
        if self._gathered.by_rank:
            self._page.put_payloads(self._page.relay, release.generation, self._gathered)
        self._gathered, self._reported = Payloads(), set()
        self._state.release()

    def _lose_coordinator(self, error: Error) -> None:
        page = self._page
        why = f"this node cannot go on with the coordinator {page.label.coordinator}: {error}"
        page.fail(page.relay, protocol.failure(page.name, why, page.absent(self._admitted)))

    def _handle_join_error(self, error: Error) -> None:
        """Retry if the coordinator is unreachable, since it may be late. Pass a refusal on."""
        text = str(error)[: protocol.MAX_FAILURE]
        if isinstance(error, DaemonUnavailableError):
            self._page.mark_unreachable(text)
        else:
            refusal = Failure(message=text, reason=error._reason)
            self._admit(Admission(ranks=self._requested, refusal=refusal))
        self._requested.clear()
        self._client, self._join_deadline = None, math.inf
        self._connect_at = time.monotonic() + _RETRY_SECONDS
