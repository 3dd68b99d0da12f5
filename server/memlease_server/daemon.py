"""Puts the daemon together, runs it, and takes it down."""

import asyncio
import contextlib
import fcntl
import logging
import os
import secrets
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from memlease import _network, _wire
from memlease._errors import AlreadyExistsError, Error, explained, quote
from memlease._group import folder
from memlease._runtime import WHOLE_FILE_LOCK, require_own_directory
from memlease._units import format_size
from memlease_server.api.access import Access
from memlease_server.api.barrier import BarrierHandlers
from memlease_server.api.grpc_door import BARRIER, MEMORY, STATS, GrpcDoor
from memlease_server.api.grpc_leases import GrpcLeases
from memlease_server.api.local import LocalDoor
from memlease_server.api.memory import MemoryHandlers
from memlease_server.api.quotas import QuotaHandlers
from memlease_server.api.regions import RegionHandlers
from memlease_server.api.service import Service
from memlease_server.api.stats import StatsHandlers
from memlease_server.api.tickets import Tickets
from memlease_server.backends.cuda import CudaBackend
from memlease_server.config import Settings
from memlease_server.core.model import Node, Pool
from memlease_server.engine import Engine
from memlease_server.machine import find_pools, raise_descriptor_limit
from memlease_server.tenants import matches, parse_tenant

log = logging.getLogger("memlease")


async def serve(settings: Settings, stop: asyncio.Event) -> None:
    """Serves until `stop` is set."""
    directory = settings.runtime_dir.absolute()
    local_path = _wire.socket_path(directory)
    grpc_path = _wire.socket_path(directory, _wire.GRPC_SOCKET)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(_locked(directory, settings.group))
        engine = Engine()
        stack.callback(engine.close)
        engine.backends = find_pools(settings)

        # The reserve is for connections, tickets, swap files and the driver.
        descriptors = raise_descriptor_limit()
        reserve = max(descriptors // 8, min(descriptors // 2, 256))
        node = Node(
            engine.scheduler,
            list(engine.backends),
            descriptor_limit=descriptors - reserve,
            cache_seconds=settings.cache_seconds,
            shared=settings.group is not None,
            first_id=secrets.randbits(48),  # An id from before a restart must not find anything.
        )
        access = Access(shared=node.shared, admin_group=settings.admin_group)
        service, tickets = Service(engine, access), Tickets(reserve // 4)
        barriers = BarrierHandlers(service, directory)
        stats = StatsHandlers(node, lambda: service.requests, barriers.stats)
        service.add(MemoryHandlers(node, access), RegionHandlers(node), QuotaHandlers(node, access))
        service.add(barriers, stats)
        _apply_tenants(settings, node, access)

        if settings.listen:
            tcp = GrpcDoor(service, [BARRIER, STATS], barriers)
            stack.push_async_callback(tcp.close)
            port = await tcp.start(settings.listen)
            log.info(
                "serving barriers and stats on %s:%d", settings.listen.rpartition(":")[0], port
            )
            if warning := _network.exposure(settings.listen):
                log.warning("%s", warning)
        leases = GrpcLeases(service, node, tickets)
        door = GrpcDoor(service, [MEMORY, BARRIER, STATS], barriers, leases)
        stack.push_async_callback(door.close)
        await door.start("unix:" + urllib.parse.quote(os.fsencode(grpc_path)))
        _open_to(grpc_path, settings.group)
        # Last, so that an answer here means that everything is up.
        stack.callback(LocalDoor(service, node, tickets, local_path, reserve // 2).close)
        _open_to(local_path, settings.group)

        chores = [
            _sample(pool, backend, stats)
            for pool, backend in engine.backends.items()
            if isinstance(backend, CudaBackend)
        ]
        if settings.idle_exit is not None:
            chores.append(_stop_when_idle(node, barriers, service, settings.idle_exit, stop))
        for chore in chores:
            stack.callback(asyncio.create_task(chore).cancel)

        pools = ", ".join(f"{pool.name} {format_size(pool.capacity)}" for pool in node.pools)
        log.info("serving at %s with %s", quote(str(directory)), pools)
        await stop.wait()
    log.info("stopped")


def _apply_tenants(settings: Settings, node: Node, access: Access) -> None:
    for rule in settings.tenants:
        tenant = access.named(access.owner, parse_tenant(rule.tenant, shared=node.shared))
        pools = [p for p in node.devices.values() if matches(rule.device, p.name, p.uuid)]
        if not pools:
            log.warning("tenant %s: this daemon has no device %s", rule.tenant, rule.device)
        for pool in pools:
            table = pool.quotas if rule.key == "quota" else pool.priorities
            table[tenant] = rule.value


def _open_to(socket_path: str, group: int | None) -> None:
    if group is not None:
        os.chown(socket_path, -1, group)
    os.chmod(socket_path, 0o600 if group is None else 0o660)


@contextlib.contextmanager
def _locked(directory: Path, group: int | None) -> Iterator[None]:
    """gRPC would silently take over a live daemon's socket, so nothing is bound without this."""
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        require_own_directory(directory)
        fd = os.open(directory / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise Error(
            f"cannot use the runtime directory {quote(str(directory))}: {error.strerror}. "
            "Choose another with --runtime-dir"
        ) from None
    try:
        try:
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, WHOLE_FILE_LOCK)
        except BlockingIOError:
            raise AlreadyExistsError(
                f"a daemon is running at {quote(str(directory))} already: "
                "use it, end it with `memlease stop`, or choose another --runtime-dir"
            ) from None
        if group is not None:
            with explained(
                f"give the runtime directory to group {group}, which must be the user's"
            ):
                os.chown(directory, -1, group)
                directory.chmod(0o750)  # Whoever could write here could pose as the daemon.
            folder.open_to_all(directory)
        yield
    finally:
        os.close(fd)


async def _sample(pool: Pool, backend: CudaBackend, stats: StatsHandlers) -> None:
    """Off the loop and off the request path, since the driver can be slow or stuck."""
    while True:
        with contextlib.suppress(Error):
            before = pool.used + pool.cached
            free, total = await asyncio.to_thread(backend.gpu.memory)
            stats.unmanaged[pool] = max(total - free - max(before, pool.used + pool.cached), 0)
        await asyncio.sleep(1)


async def _stop_when_idle(
    node: Node, barriers: BarrierHandlers, service: Service, seconds: float, stop: asyncio.Event
) -> None:
    loop = asyncio.get_running_loop()
    since, requests = loop.time(), service.requests
    while True:
        await asyncio.sleep(min(max(seconds / 10, 0.05), 1))
        if node.leases or node.buffers or barriers.busy or service.requests != requests:
            since, requests = loop.time(), service.requests
        elif loop.time() - since >= seconds:
            log.info("idle and empty for %g s", seconds)
            stop.set()
            return
