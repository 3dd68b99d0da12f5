"""The daemon's hold on its directories."""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from memlease_common.errors import AlreadyExistsError, Error, explained, quote
from memlease_common.groups import page_files
from memlease_common.runtime import WHOLE_FILE_LOCK, is_locked, require_own_directory
from memlease_common.wire import GRPC_SOCKET, LOCAL_SOCKET
from memlease_server.descriptor_store import DescriptorStore

_TRIES = 500
_STOPPING = "stopping"


@contextlib.contextmanager
def locked(directory: Path, group: int | None, store: DescriptorStore) -> Iterator[int]:
    """gRPC would silently take over a live daemon's socket, so nothing is bound without this.

    The keeper holds the lock too, so that no other daemon gets in during a restart.
    """
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        require_own_directory(directory)
        fd = os.open(directory / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise Error(
            f"cannot use the runtime directory {quote(str(directory))}: {error.strerror}. "
            "Choose another with --runtime-dir"
        ) from None
    kept = store.kept.get("lock")
    try:
        if kept is not None and os.path.sameopenfile(kept, fd):
            os.dup2(kept, fd, inheritable=False)
            os.close(store.kept.pop("lock"))
        else:
            _take(fd, directory)
            if kept is not None:
                store.remove("lock")
                os.close(store.kept.pop("lock"))
            store.store("lock", fd)
        mark_stopping(directory, False)
        if group is not None:
            with explained(
                f"give the runtime directory to group {group}, which must be the user's"
            ):
                os.chown(directory, -1, group)
                directory.chmod(0o750)  # Whoever could write here could pose as the daemon.
            page_files.open_to_all(directory)
        yield fd
    finally:
        os.close(fd)


def mark_stopping(directory: Path, stopping: bool) -> None:
    """So that a daemon which starts meanwhile waits for this one."""
    with contextlib.suppress(OSError):
        (directory / _STOPPING).touch() if stopping else (directory / _STOPPING).unlink()


def is_stopping(directory: Path) -> bool:
    return os.path.exists(directory / _STOPPING) and is_locked(directory)


def was_removed(directory: Path, lock: int) -> bool:
    """Whether the lock or a socket is gone, and the directory can be made again."""
    intact = all(os.path.lexists(directory / name) for name in (LOCAL_SOCKET, GRPC_SOCKET))
    return not (intact and os.fstat(lock).st_nlink) and _can_be_made(directory)


def to_restore(store: DescriptorStore) -> Path | None:
    """The directory that was removed under the last daemon, where its clients still look."""
    lock = store.kept.get("lock")
    if lock is None or os.fstat(lock).st_nlink:
        return None
    directory = Path(os.readlink(f"/proc/self/fd/{lock}")).parent
    return directory if _can_be_made(directory) else None


def _can_be_made(directory: Path) -> bool:
    return os.access(directory if directory.exists() else directory.parent, os.W_OK)


@contextlib.contextmanager
def spared_by_tmpfiles(directories: Iterable[Path]) -> Iterator[None]:
    """systemd-tmpfiles does not clean a directory that has a BSD lock."""
    with contextlib.ExitStack() as locks:
        for directory in directories:
            with contextlib.suppress(OSError):  # Not every file system can lock a directory.
                fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
                locks.callback(os.close, fd)
                for _ in range(_TRIES):  # It has the lock itself while it cleans.
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        break
                    time.sleep(0.01)
        yield


def _take(fd: int, directory: Path) -> None:
    try:
        _lock(fd)
    except BlockingIOError:
        raise AlreadyExistsError(
            f"a daemon is running at {quote(str(directory))} already: "
            "use it, end it with `memlease stop`, or choose another --runtime-dir"
        ) from None


def _lock(fd: int) -> None:
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, WHOLE_FILE_LOCK)
        return
    except OSError as error:
        if error.errno != errno.EINVAL:  # An older gVisor has only flock.
            raise
    # Whoever looks at that shares it for a moment. Only a daemon keeps it from being shared.
    for _ in range(_TRIES):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_UN)
        time.sleep(0.01)
    raise BlockingIOError


def open_to(socket_path: str, group: int | None) -> None:
    if group is not None:
        os.chown(socket_path, -1, group)
    os.chmod(socket_path, 0o600 if group is None else 0o660)
