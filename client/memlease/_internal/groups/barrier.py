"""`group_barrier` and its server, with MegEngine's signatures."""

import functools

from memlease_common import network
from memlease_common.errors import BarrierError, DaemonUnavailableError
from memlease_common.units import parse_seconds
from memlease_common.wire import BARRIER_SECONDS, check_rank


def create_mm_server(server_addr: str, port: int) -> int:
    """Start a server for `group_barrier` and `Group`, and return its port.

    A `port` of 0 picks a free one. The server runs in a child process, until this process has
    exited and every waiting rank has had an answer. Anyone who can reach the address can take part,
    unless MEMLEASE_NETWORK_TOKEN is set.
    """
    from memlease_common.groups.discovery import start_mm_server

    return start_mm_server(server_addr, port)


def group_barrier(
    server_addr: str, port: int, size: int, rank: int, *, timeout: float | None = None
) -> None:
    """Wait until `size` processes have called this, each with its own rank from 0.

    The server may start later than its callers. After `timeout` seconds (300 by default), or when a
    waiting process dies, every waiting process raises `BarrierError`, whose `missing_ranks` lists
    the ranks that did not arrive.
    """
    check_rank(size, rank)
    seconds = BARRIER_SECONDS if timeout is None else parse_seconds(timeout)
    target = _target(server_addr, port)
    if size == 1:
        return
    from memlease._internal.groups import barrier_stream

    try:
        barrier_stream.wait(target, size, rank, seconds)
    except (BarrierError, DaemonUnavailableError) as error:
        from memlease._internal.groups.reporting import report_failure
        from memlease_common.groups import page_files

        report_failure(page_files.runtime_dir(), "", str(error))
        if isinstance(error, BarrierError):
            raise
        # Retrying is unsafe, because the other ranks may be in the next round already.
        others = [other for other in range(size) if other != rank]
        raise BarrierError(f"the barrier failed: {error}", others) from None


_target = functools.lru_cache(maxsize=64, typed=True)(network.target)
