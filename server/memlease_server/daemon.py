"""Assembles the daemon from its parts, runs it, and shuts it down."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import os
import signal
import socket
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path

from memlease_common import network, wire
from memlease_common.errors import Error, quote
from memlease_common.runtime import job_runtime_dir
from memlease_common.units import format_size
from memlease_server import batch_jobs, machine, runtime_dir
from memlease_server.api.access import AccessRules
from memlease_server.api.barrier import BarrierHandlers
from memlease_server.api.grpc_leases import GrpcLeases
from memlease_server.api.grpc_proxy import GrpcProxy
from memlease_server.api.grpc_server import GrpcServer
from memlease_server.api.history import HistoryHandlers
from memlease_server.api.lease_stream import StreamContext
from memlease_server.api.listing import ListingHandlers
from memlease_server.api.local_server import LocalServer
from memlease_server.api.memory import MemoryHandlers
from memlease_server.api.quotas import QuotaHandlers
from memlease_server.api.regions import RegionHandlers
from memlease_server.api.service import BARRIER, MEMORY, STATS, Service
from memlease_server.api.stats import StatsHandlers
from memlease_server.api.tickets import Tickets
from memlease_server.backends.cuda import CudaBackend
from memlease_server.backends.disk import DiskBackend, prefix_of
from memlease_server.config import Settings
from memlease_server.core.events import Kind
from memlease_server.core.model import Pool
from memlease_server.core.node import Node
from memlease_server.descriptor_store import RESTART_STATUS, DescriptorStore
from memlease_server.engine import Engine, epoch
from memlease_server.history import EventLog, History, beside
from memlease_server.restart import catalogue, migration, receivers
from memlease_server.restart.catalogue_writer import CatalogueWriter, DamagedCatalogueError
from memlease_server.restart.lock_files import LockFiles
from memlease_server.restart.recovered_leases import RecoveredLeases
from memlease_server.restart.shutdown import Shutdown, StopCall
from memlease_server.restart.supervisor import SIGNALS
from memlease_server.tables.registry import Tables

log = logging.getLogger("memlease")

_SYNC_SECONDS = 600  # How long systemd is asked to allow for the final writes to disk.
# How often to check that the runtime directory still exists. This is less than the time that
# another daemon would need to start there.
_REMOVAL_POLL_SECONDS = 0.25


# Signal numbers and Stop calls, for `_Daemon.run` to handle.
Commands = asyncio.Queue[int | StopCall]


async def serve(settings: Settings, reread: Callable[[], Settings]) -> int:
    """Run the daemon until a signal or a Stop call ends it, and return the exit status.

    `reread` loads the settings again, for SIGHUP.
    """
    loop, store = asyncio.get_running_loop(), DescriptorStore()
    commands: Commands = asyncio.Queue()
    for number in SIGNALS:
        loop.add_signal_handler(number, commands.put_nowait, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    if restored := runtime_dir.removed_directory(store):
        settings = dataclasses.replace(settings, runtime_dir=restored)
    directory = settings.runtime_dir.absolute()
    wire.socket_path(directory)
    if "lock" not in store.inherited and runtime_dir.is_stopping(directory):
        log.info("waiting for the daemon that is stopping")
        while runtime_dir.is_stopping(directory) and commands.empty():
            await asyncio.sleep(0.01)

    with runtime_dir.locked(directory, settings.group, store) as lock:
        try:
            daemon = _Daemon(settings, directory, store, lock, commands)
        except DamagedCatalogueError:
            # The catalogue has been renamed, so this attempt starts without it.
            daemon = _Daemon(settings, directory, store, lock, commands)
        async with contextlib.AsyncExitStack() as servers:
            restarting = False
            try:
                await daemon.open(servers)
                restarting = await daemon.run(reread)
                daemon.node.events.note(Kind.DAEMON_STOPPED, None, pid=os.getpid())
                store.notify("STOPPING=1\nSTATUS=" + ("Restarting" if restarting else "Stopping"))
                store.extend_timeout(_SYNC_SECONDS)
            finally:
                # Stop the engine before the servers close. Otherwise each lease would end when its
                # stream closes, and could not be resumed after a restart.
                daemon.engine.close()
                daemon.writer.close(sync=not (restarting and store.survives_restart))
                daemon.history.close(is_final=not (restarting or daemon.node.buffers))
    log.info("stopped")
    return RESTART_STATUS if restarting else 0


class _Daemon:
    """The daemon's parts, wired together. The constructor also restores the catalogue's state."""

    def __init__(
        self,
        settings: Settings,
        directory: Path,
        store: DescriptorStore,
        lock: int,
        commands: Commands,
    ) -> None:
        self.settings, self.directory, self.store = settings, directory, store
        self._lock, self._commands = lock, commands
        descriptors = machine.raise_descriptor_limit()
        # The descriptors that are set aside for connections, tickets, swap files and the driver.
        self.reserve = max(descriptors // 8, min(descriptors // 2, 256))

        swap_dir = machine.make_swap_dir(settings)
        path = catalogue.path_in(settings.state_path, directory)
        owner = f"{socket.gethostname()}:{path}"
        migration.move_database(settings)
        migration.move_database(settings, beside)
        stored = catalogue.Catalogue(path, lock, lambda: prefix_of(owner, swap_dir))
        migration.move_swap_files(settings, stored.name)
        self.engine = engine = Engine(store)
        engine.backends = machine.find_pools(settings, DiskBackend(swap_dir, stored.name, owner))
        self.node = node = Node(
            engine.scheduler,
            list(engine.backends),
            descriptor_limit=descriptors - self.reserve,
            cache_seconds=settings.cache_seconds,
            shared=settings.group is not None,
            # Starting from the clock keeps the ids distinct from those of an earlier daemon.
            first_id=time.time_ns() // 1000,
        )
        node.epoch = epoch()
        self.history = History(beside(path), node.shared)
        node.events.listeners += self.history.add, EventLog().add
        access = AccessRules(shared=node.shared, admin_group=settings.admin_group)
        node.events.note(Kind.DAEMON_STARTED, None, pid=os.getpid())
        self.writer = CatalogueWriter(engine, node, stored, store)
        self.writer.restore(access.key)
        access.key = self.writer.key
        self.recovered = RecoveredLeases(
            engine, node, self.writer, LockFiles(engine, node, directory)
        )
        unlimited = settings.swap_capacity is None
        tables = Tables(engine, node)
        self.shutdown = Shutdown(
            engine, node, store, commands.put_nowait, tables.freeze, overdraw=unlimited
        )

        self.service = service = Service(engine, access, node)
        service.before_reply = tables.settle
        self.barriers = BarrierHandlers(service, directory)
        self.quotas = QuotaHandlers(node, access)
        self.stats = StatsHandlers(node, lambda: service.requests, self.barriers.stats)
        self.stats.extra_fields = lambda: {
            "buffer_count": node.value_count + tables.count(),
            "kept": bool(store),
            "catalogue_error": self.writer.error,
            "swap_files": os.fsencode(swap_dir / f"{stored.name}-*.swap").decode(errors="replace"),
            **self.shutdown.progress(),
        }
        service.add(MemoryHandlers(node, access, tables), tables, RegionHandlers(node), self.quotas)
        service.add(self.barriers, self.stats, self.shutdown, ListingHandlers(node, tables))
        service.add(HistoryHandlers(node, access, self.history))
        self.quotas.configure(settings.tenants, reapply=False)

    async def open(self, stack: contextlib.AsyncExitStack) -> None:
        """Start the servers and the background tasks. Closing `stack` stops them."""
        settings = self.settings
        directories = self.directory, settings.swap_path, settings.state_path
        stack.enter_context(runtime_dir.protected_from_tmpfiles(directories))
        await self._start_servers(stack)
        self.engine.spawn(self.recovered.wait())
        background = [
            _sample_unmanaged(pool, backend, self.stats)
            for pool, backend in self.engine.backends.items()
            if isinstance(backend, CudaBackend)
        ]
        background.append(receivers.watch(self.engine, self.node))
        if self.settings.idle_exit is not None:
            background.append(self._stop_when_idle(self.settings.idle_exit))
        if self.directory == job_runtime_dir():
            background.append(asyncio.to_thread(batch_jobs.remove_ended_jobs))
        if self.store:
            background.append(self._restart_if_removed())
        if self.store.watchdog_seconds:
            background.append(self._feed_watchdog())
        for coroutine in background:
            stack.callback(asyncio.create_task(coroutine).cancel)
        pools = ", ".join(f"{pool.name} {format_size(pool.capacity)}" for pool in self.node.pools)
        log.info("serving at %s with %s", quote(str(self.directory)), pools)
        self.store.notify(f"READY=1\nSTATUS=Serving {pools}")

    def reload(self, reread: Callable[[], Settings]) -> None:
        """Read the settings again, and apply the tenants' quotas and priorities."""

        async def configure() -> None:
            try:
                self.quotas.configure(reread().tenants, reapply=True)
            except Error as error:
                log.error("the quotas stay as they are: %s", error)
            else:
                log.info("reloaded the quotas. Other settings need a restart")

        self.store.notify(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        self.engine.spawn(configure())
        self.engine.commit()
        self.store.notify("READY=1")

    async def run(self, reread: Callable[[], Settings]) -> bool:
        """Handle commands until the buffers are saved for an exit. Return True for a restart."""
        while True:
            command = await self._commands.get()
            if command == signal.SIGHUP:
                self.reload(reread)
                continue
            restarting = command == signal.SIGUSR2 and bool(self.store)
            runtime_dir.mark_stopping(self.directory, True)
            store_survives = restarting and self.store.survives_restart
            unsaved = await self.shutdown.save(include_stored=not store_survives)
            if self.shutdown.conclude(command if isinstance(command, StopCall) else None, unsaved):
                return restarting
            runtime_dir.mark_stopping(self.directory, False)

    async def _start_servers(self, stack: contextlib.AsyncExitStack) -> None:
        settings, service = self.settings, self.service
        streams = StreamContext(service, self.node, self.recovered)
        tickets = Tickets(self.reserve // 4, shared=self.node.shared)
        if settings.metrics:
            from memlease_server import metrics

            port = metrics.serve(settings.metrics, self.engine, self.stats)
            log.info("serving metrics on %s:%d", settings.metrics.rpartition(":")[0], port)
        if settings.listen:
            # TCP callers are anonymous, so a shared daemon limits how many descriptors they can
            # take from its users.
            limit = self.reserve // 8 if self.node.shared else None
            tcp = GrpcServer(service, [BARRIER, STATS], self.barriers, most_connections=limit)
            stack.push_async_callback(tcp.close)
            port = await tcp.start(settings.listen)
            log.info(
                "serving barriers and stats on %s:%d", settings.listen.rpartition(":")[0], port
            )
            if warning := network.exposure(settings.listen):
                log.warning("%s", warning)
        server = GrpcServer(
            service, [MEMORY, BARRIER, STATS], self.barriers, GrpcLeases(streams, tickets)
        )
        stack.push_async_callback(server.close)
        path = inner = wire.socket_path(self.directory, wire.GRPC_SOCKET)
        if self.node.shared:
            inner = wire.socket_path(self.directory, "inner.sock")
            proxy = GrpcProxy(self.node, service.access, inner, self.reserve // 8)
            stack.callback((await asyncio.start_unix_server(proxy.admit, path)).close)
            stack.callback(Path(path).unlink, missing_ok=True)
        await server.start("unix:" + urllib.parse.quote(os.fsencode(inner)))
        runtime_dir.set_socket_access(inner, None)
        set_access = functools.partial(runtime_dir.set_socket_access, group=settings.group)
        set_access(path)
        # The local socket opens last, so that a reply on it means that every server is ready.
        path = wire.socket_path(self.directory)
        stack.callback(LocalServer(streams, tickets, path, self.reserve // 2, set_access).close)

    async def _feed_watchdog(self) -> None:
        while True:
            self.store.notify("WATCHDOG=1")
            await asyncio.sleep(self.store.watchdog_seconds / 3)

    async def _restart_if_removed(self) -> None:
        """Restart if the sockets or the lock file are deleted, so that they are created again."""
        while not runtime_dir.was_removed(self.directory, self._lock):
            await asyncio.sleep(_REMOVAL_POLL_SECONDS)
        log.warning("files of the runtime directory have been removed: restarting")
        self._commands.put_nowait(signal.SIGUSR2)

    async def _stop_when_idle(self, seconds: float) -> None:
        loop, node, service = asyncio.get_running_loop(), self.node, self.service
        since, requests = loop.time(), service.requests
        while True:
            await asyncio.sleep(min(max(seconds / 10, 0.05), 1))
            if node.leases or node.buffers or self.barriers.busy or service.requests != requests:
                since, requests = loop.time(), service.requests
            elif loop.time() - since >= seconds:
                log.info("stopping: idle and empty for %g s", seconds)
                self._commands.put_nowait(signal.SIGTERM)
                return


async def _sample_unmanaged(pool: Pool, backend: CudaBackend, stats: StatsHandlers) -> None:
    """Measure, once a second, how much of a GPU's memory is used outside the daemon.

    The driver can be slow or stuck, so it is called on a thread and never during a request.
    """
    while True:
        with contextlib.suppress(Error):
            before = pool.used + pool.cached
            free, total = await asyncio.to_thread(backend.gpu.memory)
            stats.unmanaged[pool] = max(total - free - max(before, pool.used + pool.cached), 0)
        await asyncio.sleep(1)
