"""Obtains memory in the tiers, for buffers and regions that leave their device."""

import contextlib
from collections.abc import Iterator

from memlease_common.errors import Error, OutOfMemoryError
from memlease_common.units import format_size
from memlease_server.core import segments
from memlease_server.core.actions import Pin, Verify
from memlease_server.core.explain import out_of_memory, recorded
from memlease_server.core.model import Backing, Buffer, Pool, PoolKind, Segment, Tenant
from memlease_server.core.node import Node


def below(node: Node, device: Pool) -> list[Pool]:
    return [t for t in node.tiers if t.kind is PoolKind.DISK or device.kind is PoolKind.GPU]


def have_room(node: Node, device: Pool, sizes: list[int]) -> bool:
    rooms = {tier: tier.capacity - tier.used for tier in below(node, device)}
    for size in sizes:
        tier = next((tier for tier, room in rooms.items() if tier.exact(size) <= room), None)
        if tier is None:
            return False
        rooms[tier] -= tier.exact(size)
    return True


def overdraft(node: Node) -> int:
    return sum(max(tier.used - tier.capacity, 0) for tier in node.tiers)


@contextlib.contextmanager
def swapping_out(node: Node, device: Pool) -> Iterator[None]:
    """Count a move to a tier while it lasts, so that requests for the device wait for it."""
    device.leaving += 1
    try:
        yield
    finally:
        device.leaving -= 1
        node.scheduler.notify(device)


async def obtain(node: Node, device: Pool, tenant: Tenant, size: int, what: str) -> Segment:
    """Take a segment from the first tier that has room.

    A swap-in may overfill a tier. Otherwise nothing could return from full tiers to a full device.
    """
    tiers, reasons = below(node, device), []
    for tier in tiers:
        try:
            return await take(node, tier, tenant, size)
        except OutOfMemoryError as error:
            reasons.append(f"{tier.name}: {error}")
    for tier in reversed(tiers) if device.swapping_in else ():
        with contextlib.suppress(OutOfMemoryError):
            return await take(node, tier, tenant, size, overdraw=True)
    free = max(0, *(tier.capacity - tier.used for tier in tiers))
    limit = f"no tier has room for {what} ({'; '.join(reasons)})"
    refusal = out_of_memory(node, tiers[-1], tenant, "tier", size, free, limit)
    raise recorded(node, refusal, tenant, None, device)


async def take_clean_copy(node: Node, buffer: Buffer) -> Segment | None:
    """Take the swap file that a locked buffer came from, if neither has changed since."""
    if not (file := segments.take_clean(buffer, node.tiers[-1])):
        return None
    try:
        await Verify(file, buffer.size)
    except BaseException as error:
        segments.free(node, file)
        if isinstance(error, Error):
            return None
        raise
    return file


async def warm(node: Node, device: Pool, tenant: Tenant, size: int) -> None:
    """Pin memory for a likely move, and leave it in the cache."""
    tier = below(node, device)[0]
    sizes = [tier.rounded(size)]
    useful = tier.kind is PoolKind.PINNED and tier.policy.caches
    if not useful or not segments.cache_misses(tier, sizes, Backing.SHARED, tenant.uid):
        return
    # Require room for two, so that this cannot push a concurrent move to disk.
    if segments.fits(node, tier, 2 * sizes, Backing.SHARED, tenant.uid):
        with contextlib.suppress(Error):
            (segment,) = await segments.take(node, tier, sizes, Backing.SHARED, tenant, None)
            try:
                await Pin(segment)
            finally:
                segments.free(node, segment)


async def take(
    node: Node, tier: Pool, tenant: Tenant, wanted: int, *, overdraw: bool = False
) -> Segment:
    room = tier.capacity - tier.used
    size = tier.rounded(wanted) if tier.rounded(wanted) <= room else tier.exact(wanted)
    if size <= room and segments.cache_misses(tier, [size], Backing.SHARED, tenant.uid):
        await segments.shrink_cache(node, tier, lambda: size - tier.free)
        await segments.free_descriptors(node, tenant.uid, tier.descriptors_for(Backing.SHARED))
    overdraw &= tier.descriptors_for(Backing.SHARED) <= node.descriptors_left(tenant.uid)
    if not (overdraw or segments.fits(node, tier, [size], Backing.SHARED, tenant.uid)):
        free = format_size(max(tier.free, 0))
        raise OutOfMemoryError(f"{free} of {format_size(tier.capacity)} is free")
    tier.overdrawn |= overdraw
    try:
        (segment,) = await segments.take(node, tier, [size], Backing.SHARED, tenant, None)
    except OutOfMemoryError:
        if not tier.clean:
            raise
        await segments.shrink_cache(node, tier, lambda: tier.cached)  # The disk itself is full.
        return await take(node, tier, tenant, wanted, overdraw=overdraw)
    return segment
