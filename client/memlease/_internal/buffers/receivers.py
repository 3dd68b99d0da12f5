"""Finding the processes that could receive the message that this thread is pickling.

The daemon keeps a block or buffer that was sent for as long as one of those processes is alive.
"""

import contextlib
import functools
import inspect
import os
import socket
import sys
import threading
from pathlib import Path
from typing import Any

from memlease_common import fork, signals
from memlease_common.v1.lease_pb2 import Receivers
from memlease_common.wire import MAX_RECEIVERS

_MAX_FRAMES = 16  # The most frames between a reducer and the call that sends.
_STDOUT, _STANDARD_STREAMS = 1, 3


def sending_connection() -> Any:
    """Return the `multiprocessing` connection that is sending the message, if there is one.

    Pickle does not pass it to a reducer, so this searches the stack. It also finds joblib's.
    """
    frame = inspect.currentframe()
    for _ in range(_MAX_FRAMES):
        if not frame or not (frame := frame.f_back):
            break
        module = frame.f_globals.get("__name__", "")
        if not module.endswith(("multiprocessing.connection", ".queues")):
            continue
        match frame.f_code.co_qualname:
            case "_ConnectionBase.send":
                return frame.f_locals["self"]
            case "SimpleQueue.put":
                return getattr(frame.f_locals["self"], "_writer", None)
            # This frame is long-lived, so reading its locals would keep the message alive.
            case "Queue._feed":
                for argument in getattr(threading.current_thread(), "_args", ()):
                    if getattr(argument, "__name__", "") == "send_bytes":
                        return argument.__self__
    return None


def may_be_elsewhere() -> bool:
    """Return whether the message is going over TCP, and so perhaps to another machine."""
    connection = sending_connection()
    if not (connection and (channel := _link_of(connection.fileno())).startswith("socket:")):
        return False
    return not _other_end(channel, connection.fileno())[0]


def find() -> Receivers:
    """Return the pipes, sockets and processes through which the message may be received."""
    channel = _link_of(connection.fileno()) if (connection := sending_connection()) else ""
    if channel.startswith("pipe:"):
        return Receivers(channels=[channel], piped=True)
    # The two ends of a socket have different names, so this process's ancestors are listed too.
    pids = [os.getpid(), *fork.lineage[-2::-1]]
    if (module := sys.modules.get("multiprocessing")) and (parent := module.parent_process()):
        pids.insert(1, parent.pid)
    channels = _all_pipes_and_sockets()
    if channel.startswith("socket:"):
        peer, far_end = _other_end(channel, connection.fileno())
        pids[1:1] = [peer] if peer and peer not in pids else []
        channels += far_end
    elif _link_of(_STDOUT).startswith("pipe:") and _parent_is_python():
        channels.append(_link_of(_STDOUT))
    return Receivers(channels=channels[-MAX_RECEIVERS:], pids=pids[:MAX_RECEIVERS])


@functools.lru_cache(MAX_RECEIVERS)
def _other_end(channel: str, fd: int) -> tuple[int, list[str]]:
    """Return a Unix socket's peer pid, or this node's sockets at a TCP connection's far end.

    `channel` is only part of the cache's key, because a descriptor's number can be reused.
    """
    blocking = os.get_blocking(fd)
    with signals.suppress(OSError), socket.socket(fileno=os.dup(fd)) as sock:
        os.set_blocking(fd, blocking)  # With a default timeout, `socket` changes this flag.
        if sock.family == socket.AF_UNIX:
            return sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED), []
        theirs, ours = (f"{each[1]:04X}" for each in (sock.getpeername(), sock.getsockname()))
        ends = (theirs, ours), (theirs, "0000")  # The listener may not have accepted yet.
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        return 0, [f"socket:[{row[9]}]" for row in rows if (row[1][-4:], row[2][-4:]) in ends]
    return 0, []


def _parent_is_python() -> bool:
    """Return whether the parent runs this Python, and so might unpickle the standard output."""
    with signals.suppress(OSError):
        return os.path.samefile(f"/proc/{os.getppid()}/exe", "/proc/self/exe")
    return False


def _all_pipes_and_sockets() -> list[str]:
    try:
        fds = [fd for fd in map(int, os.listdir("/proc/self/fd")) if fd >= _STANDARD_STREAMS]
    except OSError:
        return []
    return [name for name in map(_link_of, fds) if name.startswith(("pipe:", "socket:"))]


def _link_of(fd: int) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/self/fd/{fd}")
    return ""
