"""Locks the daemon's runtime directory, and protects its directories from removal."""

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
    """Create and lock the runtime directory, and yield the descriptor of the lock file.

    Lock the directory before binding any socket, because gRPC would silently replace the socket of
    a running daemon. The descriptor store also holds the lock, so that no other daemon can start
    here during a restart.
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
    inherited = store.inherited.get("lock")
    try:
        if inherited is not None and os.path.sameopenfile(inherited, fd):
            os.dup2(inherited, fd, inheritable=False)
            os.close(store.inherited.pop("lock"))
        else:
            _lock_or_explain(fd, directory)
            if inherited is not None:
                store.remove("lock")
                os.close(store.inherited.pop("lock"))
            store.store("lock", fd)
        mark_stopping(directory, False)
        if group is not None:
            with explained(
                f"give the runtime directory to group {group}, of which the daemon's user must be "
                "a member"
            ):
                os.chown(directory, -1, group)
                directory.chmod(0o750)  # Anyone who could write here could pose as the daemon.
            page_files.open_to_all(directory)
        yield fd
    finally:
        os.close(fd)


def mark_stopping(directory: Path, stopping: bool) -> None:
    """Create or remove the file that makes a new daemon wait until this daemon has stopped."""
    with contextlib.suppress(OSError):
        (directory / _STOPPING).touch() if stopping else (directory / _STOPPING).unlink()


def is_stopping(directory: Path) -> bool:
    """Return whether a daemon still holds the directory and has begun to stop."""
    return os.path.exists(directory / _STOPPING) and is_locked(directory)


def was_removed(directory: Path, lock: int) -> bool:
    """Return whether the lock file or a socket has been deleted and can be created again."""
    intact = all(os.path.lexists(directory / name) for name in (LOCAL_SOCKET, GRPC_SOCKET))
    return not (intact and os.fstat(lock).st_nlink) and _can_be_made(directory)


def removed_directory(store: DescriptorStore) -> Path | None:
    """Return the previous daemon's runtime directory if its lock file was deleted, or else None.

    The clients still look for the daemon there, so the new daemon creates that directory again.
    """
    lock = store.inherited.get("lock")
    if lock is None or os.fstat(lock).st_nlink:
        return None
    directory = Path(os.readlink(f"/proc/self/fd/{lock}")).parent
    return directory if _can_be_made(directory) else None


def _can_be_made(directory: Path) -> bool:
    return os.access(directory if directory.exists() else directory.parent, os.W_OK)


@contextlib.contextmanager
def protected_from_tmpfiles(directories: Iterable[Path]) -> Iterator[None]:
    """Hold a BSD lock on each directory, which stops systemd-tmpfiles from cleaning it."""
    with contextlib.ExitStack() as locks:
        for directory in directories:
            with contextlib.suppress(OSError):  # Not every file system can lock a directory.
                fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
                locks.callback(os.close, fd)
                for _ in range(_TRIES):  # systemd-tmpfiles holds the lock while it cleans.
                    with contextlib.suppress(BlockingIOError):
                        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                        break
                    time.sleep(0.01)
        yield


def _lock_or_explain(fd: int, directory: Path) -> None:
    try:
        _lock(fd)
    except BlockingIOError:
        raise AlreadyExistsError(
            f"a daemon is running at {quote(str(directory))} already: "
            "use it, end it with `memlease stop`, or choose another --runtime-dir"
        ) from None


def _lock(fd: int) -> None:
    """Lock the file exclusively, or raise BlockingIOError if another daemon has locked it."""
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, WHOLE_FILE_LOCK)
        return
    except OSError as error:
        if error.errno != errno.EINVAL:  # An older gVisor has only flock.
            raise
    # A client that checks for a daemon takes a shared flock for a moment, so retry. Only a daemon
    # takes an exclusive flock, and then the attempt at a shared flock raises.
    for _ in range(_TRIES):
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_UN)
        time.sleep(0.01)
    raise BlockingIOError


def set_socket_access(socket_path: str, group: int | None) -> None:
    """Let only the daemon's user, and the members of `group` if given, connect to a socket."""
    if group is not None:
        os.chown(socket_path, -1, group)
    os.chmod(socket_path, 0o600 if group is None else 0o660)
