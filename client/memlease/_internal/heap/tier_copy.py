"""Copying memory that this process owns into one of the daemon's tiers, and back.

Sleeping regions and training both use these classes. A copy is freed when it is collected.
"""

import functools
import os
import resource
from collections.abc import Iterable
from pathlib import Path

from memlease._internal.lease.hold import Hold
from memlease._internal.lease.session import Session
from memlease_common.devices import HOST
from memlease_common.drivers import swapfile
from memlease_common.drivers.transfer import End, transfer
from memlease_common.errors import OutOfMemoryError, explained
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.v1.region_pb2 import Extent


class HostCopy:
    """A copy in a swap file. The client writes it, because the daemon cannot read private pages.

    The copy keeps a descriptor, which protects the file if the daemon dies. With
    `spare_descriptors` it does so only while the process has used less than half of its limit.
    """

    hold: Hold

    def __init__(
        self,
        session: Session,
        source: End,
        size: int,
        name: str = "",
        *,
        spare_descriptors: bool = False,
    ) -> None:
        self._size = size
        self._fd: int | None = None

        def write(response: pb.StoreRegionResponse, fds: list[int]) -> Hold:
            self._path = Path(os.fsdecode(response.swap_file_path))
            try:
                with swapfile.opened(self._path, fds[0], size, writable=True) as file:
                    transfer(source, file, size)
            except OutOfMemoryError as error:
                raise OutOfMemoryError(str(error), "tier", size) from None
            scarce = fds[0] > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2
            if spare_descriptors and scarce and os.access(self._path, os.R_OK):
                return Hold(session, response.hold_id)
            self._fd = fds.pop()
            return Hold(session, response.hold_id, undo=functools.partial(os.close, self._fd))

        request = pb.StoreRegionRequest(device=HOST, size_bytes=size, name=name)
        self.hold = session.call("StoreRegion", request, write)

    def load(self, target: End) -> None:
        with explained(f"open the swap file {str(self._path)!r}"):
            fd = os.open(self._path, os.O_RDONLY) if self._fd is None else self._fd
        try:
            with swapfile.opened(self._path, fd, self._size, writable=False) as file:
                transfer(file, target, self._size)
        finally:
            if self._fd is None:
                os.close(fd)


class GpuCopy:
    """A copy in pinned memory or on disk, which the daemon makes from a heap's segments."""

    hold: Hold

    def __init__(
        self, session: Session, device_id: str, source: Iterable[Extent], name: str = ""
    ) -> None:
        request = pb.StoreRegionRequest(device=device_id, extents=source, name=name)
        request.size_bytes = sum(extent.size_bytes for extent in request.extents)
        self.hold = session.call("StoreRegion", request, lambda got, _: Hold(session, got.hold_id))

    def load(self, target: Iterable[Extent]) -> None:
        request = pb.LoadRegionRequest(hold_id=self.hold.hold_id, extents=target)
        self.hold.session.call("LoadRegion", request)
