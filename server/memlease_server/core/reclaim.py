"""Sends reclaim requests. The daemon cannot take memory from a client, so it must ask.

A lease has at most one request outstanding, and further needs are merged into the next request.
Requests for a stopped client therefore cannot pile up.
"""

from collections.abc import Callable, Iterable

from memlease_common.errors import InvalidArgumentError
from memlease_server.core.actions import SendReclaim
from memlease_server.core.model import Hold, Lease, PendingReclaim, Pool
from memlease_server.core.node import Node

ANSWER_SECONDS = 1.0  # One call that holds the client's GIL can delay its answer this long.
_TICK = 0.1
_MAX_HOLDS = 100_000  # In one message.
_ANSWERS = "answers"


def request_holds(node: Node, holds: Iterable[Hold]) -> None:
    """Ask clients to release these holds.

    A hold is listed in only one request. A repeated request is still answered, and the answer
    follows any release that was in flight.
    """
    leases: dict[Lease, None] = {}
    for hold in holds:
        pending = _next_reclaim(hold.lease)
        if not hold.wanted:
            hold.wanted, pending.holds[hold] = True, None
        leases[hold.lease] = None
    for lease in leases:
        _send(node, lease)


def request_heap(node: Node, lease: Lease, pool: Pool, size: int) -> None:
    """Ask a client for idle heap memory. A size of zero only checks that it responds."""
    wanted = _next_reclaim(lease).heap_bytes
    wanted[pool] = max(wanted.get(pool, 0), size)
    _send(node, lease)


def answer(node: Node, lease: Lease, reclaim_id: int) -> None:
    if reclaim_id != lease.reclaims_sent:
        raise InvalidArgumentError(f"answer Reclaim {lease.reclaims_sent}, not {reclaim_id}")
    lease.reclaims_answered = reclaim_id
    _send(node, lease)
    node.scheduler.notify(_ANSWERS)


def cancel(node: Node, lease: Lease) -> None:
    """Stop waiting for a lease's answers."""
    lease.next_reclaim, lease.reclaims_answered = None, lease.reclaims_sent
    node.scheduler.notify(_ANSWERS)


def resend(node: Node, lease: Lease) -> None:
    """Repeat the outstanding requests for a client that has reconnected."""
    pending, wanted = lease.next_reclaim, [hold for hold in lease.holds.values() if hold.wanted]
    cancel(node, lease)
    lease.next_reclaim = PendingReclaim(
        pending.heap_bytes if pending else {}, dict.fromkeys(wanted)
    )
    _send(node, lease)


def is_pending(lease: Lease) -> bool:
    return lease.reclaims_answered < lease.reclaims_sent


def is_silent(node: Node, lease: Lease) -> bool:
    return (
        is_pending(lease) and node.scheduler.running_time >= lease.reclaim_sent_at + ANSWER_SECONDS
    )


async def await_answers(
    node: Node, leases: Iterable[Lease], enough: Callable[[], bool] = lambda: False
) -> None:
    """Wait until each lease has answered its requests so far, or has timed out."""
    scheduler = node.scheduler
    due = {lease: lease.reclaims_sent + (lease.next_reclaim is not None) for lease in leases}
    give_up = scheduler.running_time + ANSWER_SECONDS
    while scheduler.running_time < give_up and not enough():
        deadlines = [
            lease.reclaim_sent_at + ANSWER_SECONDS
            for lease, reclaim_id in due.items()
            if lease.reclaims_answered < reclaim_id
            and is_pending(lease)
            and not is_silent(node, lease)
        ]
        if not deadlines:
            return
        await scheduler.wait(_ANSWERS, scheduler.stalled + min(give_up, max(deadlines)))


def _next_reclaim(lease: Lease) -> PendingReclaim:
    lease.next_reclaim = lease.next_reclaim or PendingReclaim()
    return lease.next_reclaim


def _send(node: Node, lease: Lease) -> None:
    pending = lease.next_reclaim
    if pending is None or is_pending(lease) or lease.id not in node.leases:
        return
    holds = list(pending.holds)
    later = dict.fromkeys(holds[_MAX_HOLDS:])
    lease.next_reclaim = PendingReclaim(holds=later) if later else None
    lease.reclaims_sent += 1
    lease.reclaim_sent_at = node.scheduler.running_time
    if node.reclaims_due_at is None:
        node.scheduler.spawn(_tick(node))
    node.reclaims_due_at = lease.reclaim_sent_at + ANSWER_SECONDS
    hold_ids = [hold.id for hold in holds[:_MAX_HOLDS]]
    node.scheduler.spawn(
        _perform(SendReclaim(lease, lease.reclaims_sent, pending.heap_bytes, hold_ids))
    )


async def _perform(action: SendReclaim) -> None:
    await action


async def _tick(node: Node) -> None:
    """Keep a timer set while answers are due. A late timer shows that the daemon was stalled."""
    scheduler = node.scheduler
    while scheduler.running_time < (node.reclaims_due_at or 0):
        await scheduler.wait(None, scheduler.now + _TICK)
    node.reclaims_due_at = None
