"""Prometheus metrics over HTTP. They are the statistics, less whatever has a pid or a name."""

import asyncio
import contextlib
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

_SECONDS = 5  # For a scraper to send its request, and for the daemon to give its books.
_MAX_CONNECTIONS = 8
_MAX_TENANTS = 1000  # Users choose their labels, and so could make series without end.

_DEVICE = {
    "capacity": "What the daemon may grant.",
    "used": "Resident and held by a lease or a buffer.",
    "cached": "Freed, and kept for reuse.",
    "swapped": "Belongs to the device, and is in a tier.",
    "unmanaged": "In use and off the books.",
}
_MOVES = {
    pb.EVENT_KIND_SWAPPED_OUT: "out",
    pb.EVENT_KIND_REGION_SLEPT: "out",
    pb.EVENT_KIND_SWAPPED_IN: "in",
    pb.EVENT_KIND_REGION_WOKE: "in",
}


def families(books: pb.GetStatsResponse) -> Iterator[Metric]:
    for field, text in _DEVICE.items():
        yield _by_name("device", field, text, books.devices)
    for field in "capacity", "used", "cached":
        yield _by_name("tier", field, _DEVICE[field], books.tiers)
    yield from _tenants(books)
    yield from _events(books)
    leases = books.leases
    for name, text, value in (
        ("leases", "Open leases.", len(leases)),
        ("absent_leases", "Not back since the restart.", sum(each.absent for each in leases)),
        (
            "leases_reserved_bytes",
            "Charged to leases.",
            sum(each.reserved_bytes for each in leases),
        ),
        ("leases_live_bytes", "In their blocks and buffers.", sum(e.live_bytes for e in leases)),
        ("buffers", "Buffers that take up memory.", books.buffer_count),
        ("lost_buffers", "Names whose memory was lost in a restart.", books.lost_buffer_count),
        ("descriptors_left", "For more host buffers and leases.", books.descriptors_left),
        ("catalogue_behind", "1 while it cannot be written.", bool(books.catalogue_error)),
    ):
        yield GaugeMetricFamily(f"memlease_{name}", text, value)
    waits = [g.waited_seconds for g in books.groups if g.waiting_ranks and not g.failure]
    text = "Of the barrier that has waited longest."
    yield GaugeMetricFamily("memlease_barrier_wait_seconds", text, max(waits, default=0))
    yield CounterMetricFamily("memlease_requests", "Calls and lease messages.", books.request_count)
    yield _family("build_info", "The daemon's release.", "version", [([books.version], 1)])


def _tenants(books: pb.GetStatsResponse) -> Iterator[Metric]:
    largest = sorted(books.tenants, key=lambda each: -each.used_bytes)[:_MAX_TENANTS]
    rows = [([show_tenant(t.tenant, t.uid, shared=books.shared), t.device], t) for t in largest]
    used = [(labels, each.used_bytes) for labels, each in rows]
    quotas = [(labels, each.quota_bytes) for labels, each in rows if each.HasField("quota_bytes")]
    yield _family("tenant_used_bytes", "Resident. A uid's has its labels'.", "tenant device", used)
    yield _family("tenant_quota_bytes", "The tenant's quota.", "tenant device", quotas)


def _events(books: pb.GetStatsResponse) -> Iterator[Metric]:
    # Each series starts at zero, or a rate would miss its first event.
    names = [device.name for device in books.devices]
    refusals = {(d, c): 0 for d in names for c in ("capacity", "quota", "tier", "descriptors")}
    moved = {
        (d, t.name, way): [0.0] * 3 for d in names for t in books.tiers for way in ("in", "out")
    }
    for total in books.event_totals:
        if total.kind == pb.EVENT_KIND_OUT_OF_MEMORY:
            refusals[total.device, total.detail] = total.count
        elif total.kind in _MOVES:
            sums = moved[total.device, total.detail, _MOVES[total.kind]]
            for at, more in enumerate((total.count, total.size_bytes, total.duration_seconds)):
                sums[at] += more
    yield _family("out_of_memory_total", "Requests refused.", "device cause", refusals.items())
    for at, (name, text) in enumerate(
        [
            ("swaps_total", "Moves of buffers and regions."),
            ("swap_bytes_total", "Bytes moved."),
            ("swap_seconds_total", "Time that the daemon spent on moves."),
        ]
    ):
        rows = [(labels, sums[at]) for labels, sums in moved.items()]
        yield _family(name, text, "device tier direction", rows)


def _by_name(kind: str, field: str, text: str, pools: Iterable[Any]) -> Metric:
    rows = [([pool.name], getattr(pool, f"{field}_bytes")) for pool in pools]
    return _family(f"{kind}_{field}_bytes", text, kind, rows)


def _family(
    name: str, text: str, labels: str, rows: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"memlease_{name}", text, labels=labels.split())
    for values, value in rows:
        family.add_metric(values, value)
    return family


class _Books(Collector):
    def __init__(self, read: Callable[[], pb.GetStatsResponse]) -> None:
        self._read = read

    def collect(self) -> Iterator[Metric]:
        return families(self._read())


class _Handler(WSGIRequestHandler):
    timeout = _SECONDS

    def log_message(self, *_: object) -> None:
        pass


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    """A thread per connection. At the limit the oldest is closed, so none can delay others."""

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
        socketserver.TCPServer.server_bind(self)  # Its parent would ask DNS for this host's name.
        self.server_name, self.server_port = self.socket.getsockname()[:2]
        self.setup_environ()

    def handle_error(self, *_: object) -> None:
        pass


def serve(address: str, engine: Engine, stats: StatsHandlers) -> int:
    """For as long as the process lives. Gives the port."""
    loop, registry = asyncio.get_running_loop(), prometheus_client.CollectorRegistry()

    def read() -> pb.GetStatsResponse:
        books = engine.outcome(stats.books(Caller(Tenant(REMOTE.uid), peer=REMOTE)))
        return asyncio.run_coroutine_threadsafe(books, loop).result(_SECONDS)

    registry.register(_Books(read))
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
