"""Runs the relay, given the page's path and a descriptor, since the path may be reused."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

from memlease_common import network
from memlease_common.groups import page_files
from memlease_common.groups.page import Page
from memlease_common.v1.group_pb2 import MeetRequest
from memlease_server.relay.node import CoordinatorClient, Relay


def main(path: Path, fd: int) -> None:
    page = Page.open(fd, live=True)
    if page is None or not page.state.join(page.relay):
        sys.exit("memlease: the group's page is invalid, or already has a relay")
    threading.excepthook = _crash
    # A launcher may send SIGTERM to all of a job's processes. The relay exits when its ranks do.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Relay(page, path, _connector(page.label.coordinator)).run()
    page_files.remove_if_over(path)
    os._exit(0)  # Ranks wait for this, and gRPC's threads can hold up an ordinary exit.


def _connector(coordinator: str) -> Callable[[MeetRequest], CoordinatorClient]:
    if network.is_etcd(coordinator):
        from memlease_server.relay.etcd_client import EtcdClient

        return lambda join: EtcdClient(coordinator, join)
    from memlease_server.relay.mm_client import MmServerClient

    return lambda join: MmServerClient(coordinator, join)


def _crash(failure: threading.ExceptHookArgs) -> None:
    """Exit when a thread fails, because the ranks can only detect a relay that is dead."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
