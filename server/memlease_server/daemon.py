"""Puts the daemon together, runs it, and takes it down."""

import asyncio
import contextlib
import functools
import logging
import os
import signal
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path

from memlease.common import network, wire
from memlease.common.errors import Error, quote
from memlease.common.units import format_size
from memlease_server import machine, runtime_dir
from memlease_server.api.access import Access
from memlease_server.api.barrier import BarrierHandlers
from memlease_server.api.grpc_door import BARRIER, MEMORY, STATS, GrpcDoor
from memlease_server.api.grpc_leases import GrpcLeases
from memlease_server.api.lease_stream import Streams
from memlease_server.api.local import LocalDoor
from memlease_server.api.memory import MemoryHandlers
from memlease_server.api.quotas import QuotaHandlers
from memlease_server.api.regions import RegionHandlers
from memlease_server.api.service import Service
from memlease_server.api.stats import StatsHandlers
from memlease_server.api.tickets import Tickets
from memlease_server.api.usher import Usher
from memlease_server.backends.cuda import CudaBackend
from memlease_server.config import Settings
from memlease_server.core import recovery
from memlease_server.core.model import Node, Pool
from memlease_server.engine import Engine
from memlease_server.restart import catalogue
from memlease_server.restart.absentees import Absentees
from memlease_server.restart.keeper import RESTART_STATUS, Keeper
from memlease_server.restart.scribe import Scribe

log = logging.getLogger("memlease")

_SAVE_SECONDS = 50  # For moving swapped buffers to disk at a stop.


async def serve(settings: Settings, reread: Callable[[], Settings]) -> int:
    """Serves until a signal says otherwise, and gives the process's status."""
    loop, keeper = asyncio.get_running_loop(), Keeper()
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2:
        loop.add_signal_handler(number, signals.put_nowait, number)
    directory = settings.runtime_dir.absolute()
    wire.socket_path(directory)

    with runtime_dir.locked(directory, settings.group, keeper) as lock:
        daemon = _Daemon(settings, directory, keeper, lock)
        async with contextlib.AsyncExitStack() as doors:
            restarting = False
            try:
                await daemon.open(doors, lambda: signals.put_nowait(signal.SIGTERM))
                while (received := await signals.get()) == signal.SIGHUP:
                    daemon.reload(reread)
                restarting = received == signal.SIGUSR2 and bool(keeper)
                keeper.tell("STOPPING=1")
                if not restarting:
                    await daemon.save_swapped()
            finally:
                # Before the doors close, or the leases would end with their streams.
                daemon.engine.close()
                daemon.scribe.close(sync=not restarting)
    log.info("stopped")
    return RESTART_STATUS if restarting else 0


class _Daemon:
    def __init__(self, settings: Settings, directory: Path, keeper: Keeper, lock: int) -> None:
        self.settings, self.directory, self.keeper = settings, directory, keeper
        descriptors = machine.raise_descriptor_limit()
        # For connections, tickets, swap files and the driver.
        self.reserve = max(descriptors // 8, min(descriptors // 2, 256))

        swap_dir = machine.make_swap_dir(settings)
        stored = catalogue.Catalogue(catalogue.path_in(settings.state_path, directory))
        self.engine = engine = Engine(keeper)
        engine.backends = machine.find_pools(settings, swap_dir, stored.name)
        self.node = node = Node(
            engine.scheduler,
            list(engine.backends),
            descriptor_limit=descriptors - self.reserve,
            cache_seconds=settings.cache_seconds,
            shared=settings.group is not None,
            first_id=time.time_ns() // 1000,  # So that no id of an earlier daemon comes again.
        )
        access = Access(shared=node.shared, admin_group=settings.admin_group)
        self.scribe = Scribe(engine, node, stored, keeper, lock)
        self.scribe.restore(access.key)
        access.key = self.scribe.key
        self.absentees = Absentees(engine, node, self.scribe)

        self.service = service = Service(engine, access, node)
        self.barriers = BarrierHandlers(service, directory)
        self.quotas = QuotaHandlers(node, access)
        self.stats = StatsHandlers(node, lambda: service.requests, self.barriers.stats)
        self.stats.facts = lambda: {
            "kept": bool(keeper),
            "catalogue_error": self.scribe.error,
            "swap_files": os.fsencode(swap_dir / f"{stored.name}-*.swap").decode(errors="replace"),
        }
        service.add(MemoryHandlers(node, access), RegionHandlers(node), self.quotas)
        service.add(self.barriers, self.stats)
        self.quotas.configure(settings.tenants, anew=False)

    async def open(self, stack: contextlib.AsyncExitStack, stop: Callable[[], None]) -> None:
        await self._open_doors(stack)
        self.engine.spawn(self.absentees.wait())
        chores = [
            _sample(pool, backend, self.stats)
            for pool, backend in self.engine.backends.items()
            if isinstance(backend, CudaBackend)
        ]
        if self.settings.idle_exit is not None:
            chores.append(self._stop_when_idle(self.settings.idle_exit, stop))
        if self.keeper.watchdog_seconds:
            chores.append(self._feed_watchdog())
        for chore in chores:
            stack.callback(asyncio.create_task(chore).cancel)
        pools = ", ".join(f"{pool.name} {format_size(pool.capacity)}" for pool in self.node.pools)
        log.info("serving at %s with %s", quote(str(self.directory)), pools)
        self.keeper.tell(f"READY=1\nSTATUS=Serving {pools}")

    def reload(self, reread: Callable[[], Settings]) -> None:
        async def configure() -> None:
            try:
                self.quotas.configure(reread().tenants, anew=True)
            except Error as error:
                log.error("the quotas stay as they are: %s", error)
            else:
                log.info("read the quotas again. Other settings need a restart")

        self.keeper.tell(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        self.engine.spawn(configure())
        self.engine.commit()
        self.keeper.tell("READY=1")

    async def save_swapped(self) -> None:
        try:
            saving = self.engine.outcome(recovery.save_swapped(self.node))
            await asyncio.wait_for(saving, _SAVE_SECONDS)
        except TimeoutError:
            log.warning("not all that is in pinned memory reached the disk in %d s", _SAVE_SECONDS)

    async def _open_doors(self, stack: contextlib.AsyncExitStack) -> None:
        settings, service = self.settings, self.service
        streams = Streams(service, self.node, self.absentees)
        tickets = Tickets(self.reserve // 4, shared=self.node.shared)
        if settings.metrics:
            from memlease_server import metrics

            port = metrics.serve(settings.metrics, self.engine, self.stats)
            log.info("serving metrics on %s:%d", settings.metrics.rpartition(":")[0], port)
        if settings.listen:
            # A port has no uids, so it must not take the descriptors that users need.
            most = self.reserve // 8 if self.node.shared else None
            tcp = GrpcDoor(service, [BARRIER, STATS], self.barriers, most_connections=most)
            stack.push_async_callback(tcp.close)
            port = await tcp.start(settings.listen)
            log.info(
                "serving barriers and stats on %s:%d", settings.listen.rpartition(":")[0], port
            )
            if warning := network.exposure(settings.listen):
                log.warning("%s", warning)
        door = GrpcDoor(
            service, [MEMORY, BARRIER, STATS], self.barriers, GrpcLeases(streams, tickets)
        )
        stack.push_async_callback(door.close)
        path = inner = wire.socket_path(self.directory, wire.GRPC_SOCKET)
        if self.node.shared:
            inner = wire.socket_path(self.directory, "inner.sock")
            usher = Usher(self.node, service.access, inner, self.reserve // 8)
            stack.callback((await asyncio.start_unix_server(usher.admit, path)).close)
            stack.callback(Path(path).unlink, missing_ok=True)
        await door.start("unix:" + urllib.parse.quote(os.fsencode(inner)))
        runtime_dir.open_to(inner, None)
        set_rights = functools.partial(runtime_dir.open_to, group=settings.group)
        set_rights(path)
        # Last, so that an answer here means that everything is up.
        path = wire.socket_path(self.directory)
        stack.callback(LocalDoor(streams, tickets, path, self.reserve // 2, set_rights).close)

    async def _feed_watchdog(self) -> None:
        while True:
            self.keeper.tell("WATCHDOG=1")
            await asyncio.sleep(self.keeper.watchdog_seconds / 3)

    async def _stop_when_idle(self, seconds: float, stop: Callable[[], None]) -> None:
        loop, node, service = asyncio.get_running_loop(), self.node, self.service
        since, requests = loop.time(), service.requests
        while True:
            await asyncio.sleep(min(max(seconds / 10, 0.05), 1))
            if node.leases or node.buffers or self.barriers.busy or service.requests != requests:
                since, requests = loop.time(), service.requests
            elif loop.time() - since >= seconds:
                log.info("idle and empty for %g s", seconds)
                stop()
                return


async def _sample(pool: Pool, backend: CudaBackend, stats: StatsHandlers) -> None:
    """Off the loop and off the request path, since the driver can be slow or stuck."""
    while True:
        with contextlib.suppress(Error):
            before = pool.used + pool.cached
            free, total = await asyncio.to_thread(backend.gpu.memory)
            stats.unmanaged[pool] = max(total - free - max(before, pool.used + pool.cached), 0)
        await asyncio.sleep(1)
