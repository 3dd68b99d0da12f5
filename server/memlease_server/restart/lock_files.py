"""A lock file for each lease, which shows whether its process and forked children are running.

The process holds a POSIX lock on the file, and its forked children hold a BSD lock. Unlike a pid, a
lock ends at an exec and means the same in every namespace. Unlike a socket, it survives a restart
of the daemon. Hello.wants_lock_file in lease.proto describes the client's side.
"""

import asyncio
import contextlib
import fcntl
import itertools
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from memlease_common import lease_locks
from memlease_server.core import transit
from memlease_server.core.model import Buffer, Lease, ViewHold
from memlease_server.core.node import Node
from memlease_server.engine import Engine
from memlease_server.restart.exits import has_exited

_POLL_SECONDS = 0.05
_SEARCH_SECONDS = 1.0
_MAX_SEARCH_GAP = 30  # In multiples of _SEARCH_SECONDS.


class LockFiles:
    """Creates, checks and removes the leases' lock files, in the runtime directory."""

    def __init__(self, engine: Engine, node: Node, runtime_dir: Path) -> None:
        self._engine, self._node, self._directory = engine, node, runtime_dir / "leases"

    def restore(self) -> None:
        """After a restart, resume watching for forked children, and remove unused lock files."""
        inherited = {name for each in self._node.buffers.values() for name in each.inherited_by}
        needed = {*inherited, *(lease.lock_file for lease in self._node.leases.values())}
        for path in list(self._directory.glob("*")):
            if path.name not in needed:
                self._remove(path.name)
        for name in inherited:
            self._node.scheduler.spawn(self._wait_for_children(name))

    def create(self, lease: Lease) -> list[int]:
        """Create a lease's lock file, and return a list of its descriptor, or [] on failure.

        The descriptor is read-only, so that a client cannot use it to fill the disk.
        """
        # The file may outlive the lease, and `_find_children` then reads the pid from its name.
        name = f"{lease.pid}-{secrets.token_hex(8)}"
        try:
            self._directory.mkdir(0o700, exist_ok=True)
            fd = os.open(self._directory / name, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError:
            return []
        lease.lock_file = name
        self._node.mark_changed(lease)
        return [fd]

    def process_lives(self, lease: Lease) -> bool | None:
        """Return False after the lease's process exits or calls exec, and None if unknown."""
        if not lease.lock_file:
            return None
        return self._is_locked(lease.lock_file, lambda fd, how: fcntl.lockf(fd, how, 1))

    def retire(self, lease: Lease) -> None:
        """Remove the lock file of a lease that is about to end.

        If forked children are still running, the file and the buffers that they may map are kept
        until the children exit.
        """
        if not (name := lease.lock_file):
            return
        has_children = self._is_locked(name, fcntl.flock) is not False
        if has_children and (buffers := self._inherited(lease)):
            transit.keep_for_children(self._node, buffers, name)
            self._node.scheduler.spawn(self._wait_for_children(name))
        else:
            self._remove(name)

    def _inherited(self, lease: Lease) -> list[Buffer]:
        buffers = transit.borrowed_blocks(lease)
        with contextlib.suppress(OSError), (self._directory / lease.lock_file).open("rb") as file:
            views = lease.holds_of(ViewHold)
            buffers += [v.buffer for v in views if lease_locks.is_inherited(file.fileno(), v.id)]
        return list(dict.fromkeys(buffers))

    async def _wait_for_children(self, name: str) -> None:
        """Release the buffers that are kept for a lease's children, once those have exited."""

        def kept() -> list[Buffer]:
            return [each for each in node.buffers.values() if name in each.inherited_by]

        node, finder = self._node, asyncio.create_task(self._find_children(name))
        reusable = [each for each in kept() if each.loan or each.slab]
        while (is_locked := self._is_locked(name, fcntl.flock)) is not False:
            # Without the file, keep only what another value could take over and overwrite.
            if is_locked is None and not any(each.loan or each.slab for each in reusable):
                break
            await node.scheduler.wait(None, node.scheduler.now + _POLL_SECONDS)
        finder.cancel()
        node.forks.pop(name, None)
        for buffer in kept():
            transit.release_from_children(node, buffer, name)
        self._engine.commit()
        self._remove(name)

    async def _find_children(self, name: str) -> None:
        """Keep the children's pids current for the listings. A search reads all of /proc.

        It searches again when a child exits, and otherwise ever more rarely, for new descendants.
        """
        parent = int(name.partition("-")[0])
        for searches in itertools.count(1):
            pids = await asyncio.to_thread(_find_mappers, name)
            self._node.forks[name] = parent, pids
            for _ in range(min(searches, _MAX_SEARCH_GAP)):
                await asyncio.sleep(_SEARCH_SECONDS)
                if any(has_exited(pid, 0) for pid in pids):
                    break

    def _is_locked(self, name: str, lock: Callable[[int, int], object]) -> bool | None:
        """Return whether the file is locked, or None if unknown, as when a logout removed it."""
        try:
            with (self._directory / name).open("r+b", buffering=0) as file:
                lock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return None
        return False

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self._directory / name).unlink()


def _find_mappers(name: str) -> list[int]:
    """Return the processes that map a lock file, among those that the daemon may look into."""
    pids = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if f"/leases/{name}".encode() in Path(f"/proc/{pid}/maps").read_bytes():
                pids.append(int(pid))
    return pids
