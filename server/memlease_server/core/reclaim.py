"""Asking clients for memory, which the daemon cannot take.

A lease has one ask outstanding at most. Whatever is wanted meanwhile is gathered into the next,
so a stopped client costs no more than the holds that it has.
"""

from collections.abc import Callable, Iterable

from memlease_common.errors import InvalidArgumentError
from memlease_server.core.actions import SendReclaim
from memlease_server.core.model import Hold, Lease, Node, PendingReclaim, Pool

ANSWER_SECONDS = (
    1.0  # Seconds. One call that holds the client's GIL can stall its answer that long.
)
_TICK = 0.1
_MAX_HOLDS = 100_000  # In one message.
_ANSWERS = "answers"


def request_holds(node: Node, holds: Iterable[Hold]) -> None:
    """A hold is named once. Asking again still gets an answer, after any release on its way."""
    leases: dict[Lease, None] = {}
    for hold in holds:
        pending = _next_reclaim(hold.lease)
        if not hold.wanted:
            hold.wanted, pending.holds[hold] = True, None
        leases[hold.lease] = None
    for lease in leases:
        _send(node, lease)


def request_heap(node: Node, lease: Lease, pool: Pool, size: int) -> None:
    """With a size of zero this only makes the client show that it is alive."""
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
    """The lease has ended, so nobody should wait for it."""
    lease.next_reclaim, lease.reclaims_answered = None, lease.reclaims_sent
    node.scheduler.notify(_ANSWERS)


def resend(node: Node, lease: Lease) -> None:
    """It has a stream now, and heard nothing of what it was asked before."""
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
    """Waits until each lease has answered all that it was asked so far, or has had its time."""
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
    """Keeps a timer set while clients are timed, since only a late timer shows a stall."""
    scheduler = node.scheduler
    while scheduler.running_time < (node.reclaims_due_at or 0):
        await scheduler.wait(None, scheduler.now + _TICK)
    node.reclaims_due_at = None
