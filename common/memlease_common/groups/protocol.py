"""The limits and the failure messages that ranks, relays and coordinators share."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping

from memlease_common.errors import BarrierError, Error, from_wire, quote
from memlease_common.v1.group_pb2 import Failure, Payloads

MAX_PAYLOAD = 64 << 10
MAX_GATHERED = 256 << 20  # In one round.
MAX_FAILURE = 2000  # Characters.
MAX_BATCH = 1 << 20  # etcd takes 1.5 MiB in a request.

# This UDP request is longer than its answer, so it cannot be used to amplify traffic.
WHICH_PORT = b"memlease: which port?"

# The kinds of call. A broadcast's kind is BROADCAST plus its root.
BARRIER, ALL_GATHER, BROADCAST = range(3)


def batches(payloads: Mapping[int, bytes]) -> Iterator[Payloads]:
    """Split payloads into one or more batches, each of which fits in a message."""
    batch, room = Payloads(), MAX_BATCH
    for rank, data in payloads.items():
        if len(data) > room:
            yield batch
            batch, room = Payloads(), MAX_BATCH
        batch.by_rank[rank] = data
        room -= len(data) + 16
    yield batch


def failure(name: str, why: str, missing: Iterable[int]) -> Failure:
    message = (
        f"group {quote(name)} is broken: {why[: MAX_FAILURE // 2]}. "
        "To continue, every rank must create the group again"
    )
    return Failure(message=message, missing_ranks=sorted(missing))


def lost(name: str, ranks: Collection[int]) -> Failure:
    return failure(name, f"the node of {ranks_text(ranks)} has died, or is cut off", ranks)


def timeout_reason(rank: int, generation: int, seconds: float, missing: list[int]) -> str:
    return (
        f"rank {rank} gave up on round {generation}, which had waited {seconds:.3g} s "
        f"for {ranks_text(missing)}"
    )


def mismatch(name: str, generation: int, ranks: list[int], call: int, first: int) -> Failure:
    why = (
        f"in round {generation}, {ranks_text(ranks)} called {_call_text(call)} "
        f"while others were in {_call_text(first)}"
    )
    return failure(name, why, ranks)


def title(name: str) -> str:
    return f"group {quote(name)}"


def ranks_are_taken(title: str, ranks: Iterable[int]) -> Failure:
    message = (
        f"another process has already joined {title} as {ranks_text(ranks)}: "
        "give each process its own rank"
    )
    return Failure(message=message, reason="ALREADY_EXISTS")


def wrong_size(title: str, given: int, size: int) -> Failure:
    message = f"{title} has {size} ranks, not {given}: every rank must give the same size"
    return Failure(message=message)


def as_error(failure: Failure) -> Error:
    if failure.reason:
        return from_wire(failure.reason, failure.message, {})
    return BarrierError(failure.message, failure.missing_ranks)


def ranks_text(ranks: Iterable[int]) -> str:
    listed = sorted(ranks)
    return f"rank{'s' * (len(listed) > 1)} {ranges_text(listed)}" if listed else "no rank"


def ranges_text(ranks: Iterable[int], most: int = 16) -> str:
    """Format ranks as ranges, such as "0-6,9"."""
    runs = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    texts = []
    for _, run in itertools.islice(runs, most + 1):
        first, *rest = (rank for _, rank in run)
        texts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(texts[:most] + ["..."] * (len(texts) > most))


def _call_text(call: int) -> str:
    names = {BARRIER: "barrier()", ALL_GATHER: "all_gather()"}
    return names.get(call, f"broadcast(root={call - BROADCAST})")
