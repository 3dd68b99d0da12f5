"""`memlease swap`."""

import enum
from concurrent.futures import ThreadPoolExecutor, wait

from memlease_common.units import format_size
from memlease_common.v1.memory_pb2 import GetBufferRequest
from memlease_common.wire import BUFFER_STATES, METHODS, check_name
from memlease_server.cli.daemons import Daemon, Directory, Tenant
from memlease_server.cli.output import plain, progress_bar


class Direction(enum.Enum):
    OUT = "out"
    IN = "in"


def swap(
    direction: Direction, name: str, runtime_dir: Directory = None, tenant: Tenant = None
) -> None:
    """Move a buffer to the first tier with room, or back to its device."""
    daemon = Daemon(runtime_dir, tenant)
    buffer = daemon.call("GetBuffer", GetBufferRequest(name=check_name(name))).buffer
    method = METHODS["SwapOutBuffer" if direction is Direction.OUT else "SwapInBuffer"]
    mover, shown = ThreadPoolExecutor(1), 0
    with progress_bar(name, buffer.size_bytes) as advance:
        move = mover.submit(daemon.call, method.name, method.request(name=name, id=buffer.id))
        while not wait([move], 0.1).done:
            now = daemon.call("GetBuffer", GetBufferRequest(name=name, id=buffer.id)).buffer
            advance(max(now.moved_bytes - shown, 0))
            shown = max(now.moved_bytes, shown)
        state = BUFFER_STATES[move.result().buffer.state]
    print(f"{plain(name)} ({format_size(buffer.size_bytes)}): {state}")
