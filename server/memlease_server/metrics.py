"""Serves the daemon's statistics as Prometheus metrics, without pids or buffer names."""

import asyncio
import contextlib
import itertools
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from memlease_common.errors import Error, quote
from memlease_common.v1 import stats_pb2 as pb
from memlease_server.api.stats import StatsHandlers
from memlease_server.core.model import REMOTE, Caller, Tenant
from memlease_server.engine import Engine
from memlease_server.tenants import show_tenant

# The time allowed for a scraper to send its request, and for the daemon to collect statistics.
_TIMEOUT_SECONDS = 5
_MAX_CONNECTIONS = 8
# Users choose their own labels, so without a limit they could create any number of series.
_MAX_TENANTS = 1000

_POOL_HELP = {
    "capacity": "Memory that the daemon may hand out.",
    "used": "Resident memory that a lease or a buffer holds.",
    "cached": "Memory that has been freed and is kept for reuse.",
    "swapped": "Memory that has been swapped out from the device to a tier.",
    "unmanaged": "Memory in use on the device that the daemon does not manage.",
}
_SWAP_DIRECTIONS = {
    pb.EVENT_KIND_SWAPPED_OUT: "out",
    pb.EVENT_KIND_REGION_SLEPT: "out",
    pb.EVENT_KIND_SWAPPED_IN: "in",
    pb.EVENT_KIND_REGION_WOKE: "in",
}
_FAILURES = {
    pb.EVENT_KIND_WORKER_DIED: ("worker_deaths", "Workers that were killed, or that crashed."),
    pb.EVENT_KIND_BARRIER_BROKEN: ("barrier_failures", "Reports that a barrier is broken."),
}


def families(stats: pb.GetStatsResponse) -> Iterator[Metric]:
    """Convert the daemon's statistics into metric families."""
    for field, text in _POOL_HELP.items():
        yield _pool_family("device", field, text, stats.devices)
    for field in "capacity", "used", "cached":
        yield _pool_family("tier", field, _POOL_HELP[field], stats.tiers)
    yield from _tenants(stats)
    yield from _events(stats)
    leases = stats.leases
    for name, text, value in (
        ("leases", "Open leases.", len(leases)),
        (
            "absent_leases",
            "Leases whose client has not reconnected since the restart.",
            sum(each.absent for each in leases),
        ),
        (
            "leases_reserved_bytes",
            "Memory that is charged to leases.",
            sum(each.reserved_bytes for each in leases),
        ),
        (
            "leases_live_bytes",
            "Memory that is in use in leases' blocks and buffers.",
            sum(e.live_bytes for e in leases),
        ),
        (
            "leases_mapped_bytes",
            "Buffers that leases have views of. A buffer counts once for each lease.",
            sum(each.mapped_bytes for each in leases),
        ),
        ("buffers", "Buffers that take up memory.", stats.buffer_count),
        ("lost_buffers", "Buffers whose memory was lost in a restart.", stats.lost_buffer_count),
        (
            "descriptors_left",
            "Descriptors left for more host buffers and leases.",
            stats.descriptors_left,
        ),
        (
            "catalogue_behind",
            "1 while the catalogue cannot be written.",
            bool(stats.catalogue_error),
        ),
    ):
        yield GaugeMetricFamily(f"memlease_{name}", text, value)
    waits = [g.waited_seconds for g in stats.groups if g.waiting_ranks and not g.failure]
    text = "The longest current wait at any barrier."
    yield GaugeMetricFamily("memlease_barrier_wait_seconds", text, max(waits, default=0))
    yield CounterMetricFamily("memlease_requests", "Calls and lease messages.", stats.request_count)
    yield _family("build_info", "The daemon's release.", "version", [([stats.version], 1)])


def _tenants(stats: pb.GetStatsResponse) -> Iterator[Metric]:
    largest = sorted([*stats.tenants, *stats.tenants_in_tiers], key=lambda each: -each.used_bytes)
    tiers = {tier.name for tier in stats.tiers}

    def rows(
        field: str, wanted: Callable[[pb.TenantStats], bool]
    ) -> Iterator[tuple[Sequence[str], float]]:
        for each in itertools.islice(filter(wanted, largest), _MAX_TENANTS):
            tenant = show_tenant(each.tenant, each.uid, shared=stats.shared)
            yield [tenant, each.device], getattr(each, field)

    yield _family(
        "tenant_used_bytes",
        "The tenant's resident memory. A uid's figure includes its labels.",
        "tenant device",
        rows("used_bytes", lambda each: each.device not in tiers),
    )
    yield _family(
        "tenant_swapped_bytes",
        "The tenant's memory in a tier. A uid's figure includes its labels.",
        "tenant tier",
        rows("used_bytes", lambda each: each.device in tiers),
    )
    quotas = rows("quota_bytes", lambda each: each.HasField("quota_bytes"))
    yield _family("tenant_quota_bytes", "The tenant's quota.", "tenant device", quotas)


def _events(stats: pb.GetStatsResponse) -> Iterator[Metric]:
    # Every series is exported from zero, because rate() would otherwise miss its first event.
    names = [device.name for device in stats.devices]
    refusals = {(d, c): 0 for d in names for c in ("capacity", "quota", "tier", "descriptors")}
    refusals["", "descriptors"] = 0  # A lease that is refused has no device.
    moved = {
        (d, t.name, direction): [0.0] * 3
        for d in names
        for t in stats.tiers
        for direction in ("in", "out")
    }
    for total in stats.event_totals:
        if total.kind == pb.EVENT_KIND_OUT_OF_MEMORY:
            refusals[total.device, total.detail] = total.count
        elif total.kind in _SWAP_DIRECTIONS:
            sums = moved[total.device, total.detail, _SWAP_DIRECTIONS[total.kind]]
            for index, amount in enumerate((total.count, total.size_bytes, total.duration_seconds)):
                sums[index] += amount
    yield _family(
        "out_of_memory_total",
        "Requests refused for lack of memory.",
        "device cause",
        refusals.items(),
    )
    for index, (name, text) in enumerate(
        [
            ("swaps_total", "Swaps of buffers and regions."),
            ("swap_bytes_total", "Bytes swapped."),
            ("swap_seconds_total", "Time that the daemon spent on swaps."),
        ]
    ):
        rows = [(labels, sums[index]) for labels, sums in moved.items()]
        yield _family(name, text, "device tier direction", rows)
    for kind, (name, text) in _FAILURES.items():
        count = sum(total.count for total in stats.event_totals if total.kind == kind)
        yield CounterMetricFamily(f"memlease_{name}", text, count)


def _pool_family(kind: str, field: str, text: str, pools: Iterable[Any]) -> Metric:
    rows = [([pool.name], getattr(pool, f"{field}_bytes")) for pool in pools]
    return _family(f"{kind}_{field}_bytes", text, kind, rows)


def _family(
    name: str, text: str, labels: str, rows: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    """Build a counter if `name` ends in _total, and otherwise a gauge."""
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"memlease_{name}", text, labels=labels.split())
    for values, value in rows:
        family.add_metric(values, value)
    return family


class _StatsCollector(Collector):
    def __init__(self, read: Callable[[], pb.GetStatsResponse]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        return families(self._read())


class _Handler(WSGIRequestHandler):
    timeout = _TIMEOUT_SECONDS

    def log_message(self, *_: object) -> None:
        pass


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    """An HTTP server with a thread for each connection.

    At the limit it closes the oldest connection, so that an idle client cannot block the others.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, address: tuple[str, int]) -> None:
        super().__init__(address, _Handler)
        self._open: list[socket.socket] = []
        self._closed = threading.Condition()

    def process_request(self, request: Any, address: Any) -> None:
        with self._closed:
            if len(self._open) == _MAX_CONNECTIONS:
                with contextlib.suppress(OSError):
                    self._open[0].shutdown(socket.SHUT_RDWR)
                self._closed.wait_for(lambda: len(self._open) < _MAX_CONNECTIONS)
            self._open.append(request)
        super().process_request(request, address)

    def close_request(self, request: Any) -> None:
        with self._closed:
            self._open.remove(request)
            request.close()
            self._closed.notify()

    def server_bind(self) -> None:
        # Skip HTTPServer.server_bind, which looks up this host's name in DNS.
        socketserver.TCPServer.server_bind(self)
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, *_: object) -> None:
        pass


def serve(address: str, engine: Engine, stats: StatsHandlers) -> int:
    """Serve metrics on a background thread until the process exits, and return the port."""
    loop, registry = asyncio.get_running_loop(), prometheus_client.CollectorRegistry()

    def read() -> pb.GetStatsResponse:
        reading = engine.outcome(stats.collect(Caller(Tenant(REMOTE.uid), peer=REMOTE)))
        return asyncio.run_coroutine_threadsafe(reading, loop).result(_TIMEOUT_SECONDS)

    registry.register(_StatsCollector(read))
    prometheus_client.ProcessCollector(registry=registry)
    host, _, port = address.rpartition(":")
    _Server.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        server = _Server((host.strip("[]"), int(port)))
    except OSError as error:
        raise Error(
            f"cannot serve metrics on {quote(address)}: {error.strerror}. Choose another --metrics"
        ) from None
    server.set_app(prometheus_client.make_wsgi_app(registry))
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return server.server_port
