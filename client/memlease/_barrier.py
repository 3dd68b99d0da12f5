"""Meeting at a barrier over gRPC, with MegEngine's signatures. It needs no daemon."""

import functools
import math
import operator
import os
from typing import TYPE_CHECKING

from memlease import _runtime
from memlease._errors import (
    BarrierError,
    DaemonUnavailableError,
    Error,
    InvalidArgumentError,
    quote,
)
from memlease._units import parse_seconds
from memlease._wire import BARRIER_GRACE, BARRIER_SECONDS, check_rank
from memlease.transport import claim_grpc
from memlease.v1.barrier_pb2 import WaitRequest

if TYPE_CHECKING:
    from memlease.transport.rpc import Channel

_STARTUP_SECONDS = 60.0


def create_mm_server(server_addr: str, port: int) -> int:
    """Starts a server for `group_barrier`, and returns its port. Port 0 picks a free one.

    It runs in a child process until this process has exited and its waiters are answered.
    Anyone who can reach the address can take part.
    """
    import select
    import subprocess

    arguments = [_target(server_addr, port, least_port=0), str(os.getpid())]
    server = _runtime.start_server("memlease_server.mm_server", arguments, stdout=subprocess.PIPE)
    poller = select.poll()
    with server.stdout or open(os.devnull, "rb") as output:
        poller.register(output, select.POLLIN)
        line = output.readline().decode().strip() if poller.poll(_STARTUP_SECONDS * 1000) else ""
    if line.isdigit():
        return int(line)
    server.kill()
    raise Error(line or "the barrier's server did not start: see its error output")


def group_barrier(
    server_addr: str, port: int, size: int, rank: int, *, timeout: float | None = None
) -> None:
    """Waits until `size` processes, each with its own rank from 0, have called this.

    The server need not be up yet. After `timeout` seconds (300 by default), or when a waiter
    dies, every waiter raises `BarrierError`, whose `missing_ranks` says who was not there.
    """
    check_rank(size, rank)
    seconds = BARRIER_SECONDS if timeout is None else parse_seconds(timeout)
    target = _target(server_addr, port, least_port=1)
    if size == 1:
        return
    channel = _channel(target, port, os.getpid())
    request = WaitRequest(size=size, rank=rank, timeout_seconds=seconds)
    try:
        limit = None if seconds == math.inf else seconds + BARRIER_GRACE
        channel.call("Wait", request, timeout=limit, wait_for_ready=True)
    except DaemonUnavailableError as error:
        # It is not tried again: the others may have been released, and be in the next round.
        others = [other for other in range(size) if other != rank]
        raise BarrierError(f"the barrier failed: {error}", others) from None


@functools.lru_cache(maxsize=64)
def _channel(target: str, port: int, pid: int) -> "Channel":
    """The pid keeps a forked child from finding its parent's."""
    if not claim_grpc():
        raise Error(
            "gRPC cannot be used in a child that was forked after its parent had used it: "
            "start this process with the 'spawn' method"
        )
    from memlease.transport.rpc import Channel

    return Channel(target, port, _runtime.patience())


def _target(host: str, port: int, least_port: int) -> str:
    if not least_port <= operator.index(port) <= 65535:
        raise InvalidArgumentError(f"a port is {least_port} to 65535, not {port}")
    bare = host.strip().removeprefix("[").removesuffix("]")
    named = all(c.isascii() and (c.isalnum() or c in ".-_:%") for c in bare)
    if not bare or not named or bare.count(":") == 1 or bare == "unix":
        raise InvalidArgumentError(f"{quote(host)} is not a host's name or address, with no port")
    return f"[{bare}]:{port}" if ":" in bare else f"{bare}:{port}"
