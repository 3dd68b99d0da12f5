"""The tenants' tables: when each is created and tidied, and what the RPC handlers need of them."""

import contextlib
import functools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator

from memlease_common import table as native
from memlease_common.devices import HOST
from memlease_common.errors import Error, InUseError, InvalidArgumentError, NotFoundError
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.wire import TABLE_NAME, check_name
from memlease_server.core import buffers, moves, names, reclaim, segments, snapshots
from memlease_server.core.model import (
    Buffer,
    BufferState,
    Caller,
    Lease,
    Name,
    Pool,
    PoolKind,
    Role,
    Tenant,
    ViewHold,
)
from memlease_server.core.node import Node
from memlease_server.engine import Engine, epoch
from memlease_server.tables import slabs
from memlease_server.tables.entries import could_hold, mark_of
from memlease_server.tables.table import Table

# A table costs memory and several calls to set up, so a tenant gets one only when one of its leases
# has put this many small values, or when its user has many buffers.
_PUTS_BEFORE_A_TABLE = 16
_MANY_BUFFERS = 1024
_BURST_SECONDS = 0.02  # A lease that has had a table gets another after two puts within this time.
_MIN_LIMIT = 16 << 20  # A tenant whose host memory is limited to less than this gets no table.

# The time between two rounds of tidying, which grows with the work that a round takes.
_TIDY_SECONDS = 0.25
_SECONDS_PER_VALUE = 2e-6
_SECONDS_PER_GUARD = 1e-4


class Tables:
    def __init__(self, engine: Engine, node: Node) -> None:
        """Take over the tables that were restored from the catalogue."""
        self._engine, self._node = engine, node
        self._tables: dict[Tenant, Table] = {}
        self._calls: Counter[Name] = Counter()  # How many calls are using each name.
        self._finished: set[Name] = set()  # The names whose last call is about to be answered.
        node.on_lease_closed, node.on_shortage = self._on_lease_closed, self._on_shortage
        node.on_slot_left, node.before_swapping_slab = self._on_slot_left, self._before_swapping
        node.pinning_pids_of_table = functools.partial(slabs.pinning_pids, node)
        node.ask_viewers_of_slot = functools.partial(slabs.ask_viewers, node)
        for buffer in [each for each in node.buffers.values() if each.is_table]:
            if buffer.state is not BufferState.PUBLISHED:
                names.unlink(node, buffer)
            else:
                self._table_of(buffer.tenant).adopt(buffer)

    # For the handlers

    @contextlib.asynccontextmanager
    async def using(self, caller: Caller, tenant: Tenant, name: str) -> AsyncIterator[None]:
        """Make the core the authority on a name, for the length of a call."""
        key = tenant, check_name(name)
        if tenant.uid != caller.tenant.uid:
            # A table's values are all private, and another user must not slow their owner down.
            try:
                yield
            except NotFoundError:
                if (table := self._tables.get(tenant)) and table.has(name):
                    raise names.unshared_error(caller, tenant) from None
                raise
            return
        self._calls[key] += 1
        try:
            if table := self._tables.get(tenant):
                await table.load()
                await self._keep_up(table)
                await self._engine.until_resumed()
                table.take(name)
            yield
        finally:
            segments.tally(self._calls, key, -1)
            if tenant in self._tables:
                self._finished.add(key)

    def settle(self) -> None:
        """Give back the names of calls that have finished. Call it after their commit."""
        while self._finished:
            tenant, name = self._finished.pop()
            with contextlib.suppress(Error):  # The next round of tidying tries again.
                if (table := self._tables.get(tenant)) and self._give_back(table, name):
                    self._node.scheduler.spawn(self._give_back_with_room(table, name))

    async def name_of(self, caller: Caller, name: str, buffer_id: int) -> Name | None:
        """Return the name that the buffer with this id has, or would have, if it has one."""
        if buffer := names.by_id(self._node, caller, buffer_id):
            return buffer.key if buffer.name and buffer.role is Role.VALUE else None
        for table in [
            each for each in self._tables.values() if each.tenant.uid == caller.tenant.uid
        ]:
            await table.load()
            if directory := table.directory:
                found = name or directory.name_of(buffer_id).decode(errors="replace")
                if (entry := directory.find(found)).is_live and entry.id == buffer_id:
                    return table.tenant, found
        return None

    def least_version(self, tenant: Tenant) -> int:
        """Return a version that is above those of the tenant's small values."""
        self._node.epoch = epoch()
        table = self._tables.get(tenant)
        return table.directory.next_version(0) if table and table.directory else 0

    def note_put(self, caller: Caller, buffer: Buffer) -> None:
        """Count a publication, and start a table if its tenant has a use for one."""
        node, lease = self._node, caller.lease
        if buffer.tenant in self._tables or not could_hold(buffer):
            return
        wanted = self._has_many_buffers(buffer.tenant)
        if lease:
            in_a_burst = node.scheduler.now < lease.small_put_at + _BURST_SECONDS
            lease.small_puts, lease.small_put_at = lease.small_puts + 1, node.scheduler.now
            wanted |= lease.small_puts % _PUTS_BEFORE_A_TABLE == 0
            wanted |= lease.small_puts > _PUTS_BEFORE_A_TABLE and in_a_burst
        if wanted and slabs.host_limit(node, buffer.tenant) >= _MIN_LIMIT:
            self._table_of(buffer.tenant)

    def is_open(self, tenant: Tenant) -> bool:
        return tenant in self._tables and not self._tables[tenant].frozen

    def tenants(self) -> list[Tenant]:
        return sorted(self._tables)

    async def page(
        self, tenant: Tenant, after: str, count: int, name: str = ""
    ) -> list[tuple[str, native.Entry, Buffer]]:
        """Return the name, entry and slab of the first values whose names come after `after`."""
        if table := self._tables.get(tenant):
            await table.load()
        if not (table and (directory := table.directory)):
            return []
        for _ in range(2):  # A short page would seem to be the last.
            entries = directory.page(after, count) if not name else [directory.find(name)]
            by_id = {slab.id: slab for slab in table.slabs}
            # A name that is not UTF-8 is damaged, and would not say where the next page starts.
            found = [
                (text, entry, slab)
                for entry in entries
                if (slab := by_id.get(entry.slab))
                and (text := (raw := entry.name).decode(errors="replace")).encode() == raw
            ]
            if name:
                return found if name > after and entries[0].is_live else []
            if len(found) == len(entries):
                break
            table.sweep()
        return found

    def deleted(self, tenant: Tenant) -> list[tuple[str, native.Entry, Buffer]]:
        """Return the same for the deleted values that are still viewed. Call `page` first."""
        table = self._tables.get(tenant)
        found = table.deleted.find(table.directory) if table and table.directory else ()
        return [(entry.name.decode(errors="replace"), entry, slab) for entry, slab in found]

    def on_loss_deleted(self, tenant: Tenant, name: str) -> None:
        if name == TABLE_NAME and (table := self._tables.get(tenant)):
            table.stop_waiting()

    def count(self) -> int:
        return sum(table.directory.count() for table in self._tables.values() if table.directory)

    async def separate(self, caller: Caller, buffer: Buffer, *, to_move: bool) -> None:
        """Give a buffer memory of its own, if it is in a slot.

        Read-only views stay on the slot, and the buffer cannot be written while they do. They are
        refused only if the buffer is about `to_move`.
        """
        if not buffer.slab:
            return
        async with moves.Lock(self._node, buffer):
            if buffer.state is not BufferState.PUBLISHED:
                raise names.gone_error(buffer.name)
            if not (slab := buffer.slab):  # Another call was first.
                return
            await buffers.make_resident(self._node, caller, buffer)
            await (self._require_no_viewer if to_move else self._require_no_writer)(buffer)
            await buffers.copy_out_of_slot(self._node, caller, buffer, to_move=to_move)
            slabs.release_left_slots(self._node, slab)

    async def _require_no_viewer(self, buffer: Buffer) -> None:
        if viewers := await slabs.ask_viewers(self._node, buffer):
            who = ", ".join(f"{each} has a live view" for each in viewers[:10])
            raise InUseError(f"{buffer} cannot move: {who}. Drop the views and try again")

    async def _require_no_writer(self, buffer: Buffer) -> None:
        await moves.ask_for_holds(self._node, buffer.views)
        if buffer.inherited_by:
            raise InUseError(
                f"{buffer} must move to be shared, and a forked child of an ended process has "
                "a view of it that may be writable: share it once that child has exited"
            )
        if any(view.writable for view in buffer.views):
            raise InUseError(
                f"{buffer} must move to be shared, and a process has a writable view of it: "
                "share the buffer before opening it for writing"
            )

    async def OpenTable(self, caller: Caller, request: pb.OpenTableRequest) -> pb.OpenTableResponse:
        lease, tenant = caller.require_lease(), caller.tenant
        if not 0 <= request.size_bytes <= native.MAX_VALUE:
            raise InvalidArgumentError(f"a table holds values of 0 to {native.MAX_VALUE} bytes")
        quota = lease.quota_on(host := self._node.devices[HOST])
        response = pb.OpenTableResponse(
            max_size_bytes=native.MAX_VALUE if quota is None else min(quota, native.MAX_VALUE),
            lease_mark=mark_of(lease),
            uid=tenant.uid,
            pid=max(lease.pid, 0),
            max_transient_size_bytes=slabs.max_transient_size(lease, host),
            has_own_slabs=bool(slabs.payer(lease, host)),
        )
        if table := self._tables.get(tenant):
            with contextlib.suppress(Error):
                await table.load()
                await table.rebuild()
                if request.HasField("size_bytes") and self._tables.get(tenant) is table:
                    creator = lease if request.transient else None
                    slab = await table.slab_with_room(request.size_bytes, lease.priority, creator)
                    response.slab_id = slab.id
            if table.buffer and not table.frozen:
                response.directory_id = table.buffer.id
        return response

    async def freeze(self, slabs_go_to_disk: bool, overdraw: bool) -> None:
        """Stop clients from changing any table, so that the tables can be saved."""
        for table in self._tables.values():
            table.freeze()
        for table in list(self._tables.values()) if slabs_go_to_disk else ():
            with contextlib.suppress(Error):  # The directory's snapshot has the names too.
                await table.save_names(filter(snapshots.lacks_disk_copy, table.slabs), overdraw)

    # Tidying

    def _table_of(self, tenant: Tenant) -> Table:
        if tenant not in self._tables:
            in_use = functools.partial(self._names_in_use, tenant)
            table = self._tables[tenant] = Table(self._engine, self._node, tenant, in_use)
            self._node.scheduler.spawn(self._maintain(table))
        return self._tables[tenant]

    def _has_many_buffers(self, tenant: Tenant) -> bool:
        node = self._node
        return node.buffer_counts[tenant.uid] >= min(_MANY_BUFFERS, node.descriptor_limit // 8)

    async def _keep_up(self, table: Table) -> None:
        """Free descriptors now, if new names could use up the rest before the next tidying."""
        table.guards_left = min(table.guards_left, len(table.guarded))
        if len(table.guarded) - table.guards_left > self._node.descriptors_left(table.tenant.uid):
            table.guards_left = len(table.guarded)  # Other calls need not do the same.
            await moves.ask_for_holds(self._node, self._cached_views(table))
            await self._engine.until_resumed()
            await self._give_back_all(table)

    def _cached_views(self, table: Table) -> list[ViewHold]:
        """Return the views that may keep small values from giving up their descriptors."""
        published = (self._node.published.get((table.tenant, name)) for name in table.guarded)
        small = [each for each in published if each and could_hold(each) and not each.slab]
        return [view for each in small for view in each.views if not view.wanted]

    def _names_in_use(self, tenant: Tenant) -> Iterator[str]:
        node = self._node
        for keys in node.published, node.reserved, node.lost, self._calls:
            yield from [name for owner, name in keys if owner == tenant]

    async def _maintain(self, table: Table) -> None:
        engine, scheduler = self._engine, self._node.scheduler
        while True:
            await engine.until_recovered()
            await engine.until_resumed()
            with contextlib.suppress(Error):
                await table.load()
                await table.sweep_and_save()
                if self._has_many_buffers(table.tenant):
                    reclaim.request_holds(self._node, self._cached_views(table))
                await self._give_back_all(table)
                if table.close_if_empty():
                    del self._tables[table.tenant]
                    engine.commit()
                    return
            engine.commit()
            work = table.values * _SECONDS_PER_VALUE + len(table.guarded) * _SECONDS_PER_GUARD
            await scheduler.wait(None, scheduler.now + _TIDY_SECONDS + work)

    async def _give_back_all(self, table: Table) -> None:
        with contextlib.suppress(Error):
            await table.rebuild()
        for name in list(table.guarded):
            with contextlib.suppress(Error):
                if self._give_back(table, name):
                    await self._give_back_with_room(table, name)
        table.guards_left = len(table.guarded)

    def _give_back(self, table: Table, name: str) -> Buffer | None:
        in_use = (table.tenant, name) in self._calls or self._engine.stopping
        return None if in_use else table.give_back(name)

    async def _give_back_with_room(self, table: Table, name: str) -> None:
        with contextlib.suppress(Error):
            if buffer := self._give_back(table, name):
                await table.slab_with_room(buffer.size, buffer.priority, buffer.creator)
                self._give_back(table, name)

    def _on_lease_closed(self, lease: Lease) -> None:
        table = self._tables.get(lease.tenant)
        if table and table.directory and table.directory.has_lease_marks():
            self._sweep(table.sweep)

    def _on_slot_left(self, buffer: Buffer) -> None:
        if (table := self._tables.get(buffer.tenant)) and (slab := buffer.slab):
            table.saved.forget(slab, slabs.slot_at(slab, buffer.offset))

    async def _before_swapping(self, slab: Buffer) -> None:
        if slab.state is BufferState.PUBLISHED:
            await self._tables[slab.tenant].save_names([slab], bool(slab.device.swapping_in))

    def _on_shortage(self, pool: Pool) -> None:
        for table in self._tables.values() if pool.kind is PoolKind.HOST else ():
            self._sweep(functools.partial(table.sweep_if_due, urgent=True))

    def _sweep(self, sweep: Callable[[], object]) -> None:
        if not self._engine.stopping:
            with contextlib.suppress(Error):
                sweep()
