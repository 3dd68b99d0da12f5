"""`memlease swap`: moves a buffer between its device and a tier."""

import enum
from typing import Annotated

import typer

from memlease_common.tasks import Task, spawn
from memlease_common.units import format_size
from memlease_common.v1.memory_pb2 import GetBufferRequest
from memlease_common.wire import BUFFER_STATES, METHODS, check_name
from memlease_server.cli.daemons import Daemon, RuntimeDirOption, TenantOption
from memlease_server.cli.output import printable, progress_bar


class Direction(enum.Enum):
    OUT = "out"
    IN = "in"


def swap(
    direction: Annotated[
        Direction,
        typer.Argument(
            metavar="out|in",
            help="out moves the buffer to the first tier that has room. in moves it back to its "
            "device.",
        ),
    ],
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the buffer.")],
    runtime_dir: RuntimeDirOption = None,
    tenant: TenantOption = None,
) -> None:
    """Swap a buffer out to pinned host memory or disk, or back in to its device."""
    daemon = Daemon(runtime_dir, tenant)
    buffer = daemon.call("GetBuffer", GetBufferRequest(name=check_name(name))).buffer
    method = METHODS["SwapOutBuffer" if direction is Direction.OUT else "SwapInBuffer"]
    move, shown = Task(lambda: daemon.call(method.name, method.request(name=name, id=buffer.id))), 0
    with progress_bar(name, buffer.size_bytes) as advance:
        spawn(move.run)
        while not move.wait(0.1):
            now = daemon.call("GetBuffer", GetBufferRequest(name=name, id=buffer.id)).buffer
            advance(max(now.moved_bytes - shown, 0))
            shown = max(now.moved_bytes, shown)
        state = BUFFER_STATES[move.result().buffer.state]
    print(f"{printable(name)} ({format_size(buffer.size_bytes)}): {state}")
