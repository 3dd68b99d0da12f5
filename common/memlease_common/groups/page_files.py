"""Creating, joining, listing and removing the pages in a runtime directory.

To join or remove a page, a process takes the file's lock and checks that the file has not been
unlinked. A broken page is unlinked to make way for a new page, while its ranks keep it open.
"""

import contextlib
import fcntl
import functools
import itertools
import os
import stat
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from memlease_common import runtime
from memlease_common.errors import BarrierError, PermissionDeniedError, explained, quote
from memlease_common.groups import protocol
from memlease_common.groups.page import Page
from memlease_common.signals import suppress
from memlease_common.tasks import raise_if_cancelled
from memlease_common.v1.group_pb2 import GroupStats
from memlease_common.wire import MAX_NAME

MAX_SHOWN = 1024  # The most pages that are listed, or examined in one sweep.
_SUBDIRECTORY = "groups"
_SUFFIX = ".page1"  # The number is the version of the page's layout.
_SAFE_OPEN_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK


def runtime_dir() -> Path:
    """Return the runtime directory for pages, which is the same whether or not a daemon runs."""
    if given := runtime.given_address():
        return given
    if os.access(runtime.SYSTEM_RUNTIME_DIR / _SUBDIRECTORY, os.W_OK, effective_ids=True):
        return runtime.SYSTEM_RUNTIME_DIR
    return runtime.user_runtime_dir()


def open_to_all(directory: Path) -> None:
    """Let every user of a shared daemon create pages in its runtime directory, as in /tmp."""
    with explained(f"make a directory for groups in {quote(str(directory))}"):
        (directory / _SUBDIRECTORY).mkdir(exist_ok=True)
        (directory / _SUBDIRECTORY).chmod(0o1777)


def path_of(directory: Path, label: GroupStats) -> Path:
    import hashlib

    with explained(f"keep groups in {quote(str(directory))}"):
        directory.mkdir(0o700, parents=True, exist_ok=True)
        if directory == runtime.user_runtime_dir():
            runtime.require_own_directory(directory)
        (directory / _SUBDIRECTORY).mkdir(0o700, exist_ok=True)
    # With a coordinator, each size gets its own page, and the coordinator checks the size.
    # Otherwise a rank with a wrong size could arrive first and shut out the node's other ranks.
    key = repr((label.name, label.coordinator, label.size if label.coordinator else 0))
    digest = hashlib.sha256(key.encode()).hexdigest()[:32]
    return directory / _SUBDIRECTORY / f"{_boot()}-{os.geteuid()}-{digest}{_SUFFIX}"


def join(path: Path, label: GroupStats, rank: int) -> tuple[Page, bool]:
    """Add the rank to the page. Return the page, and whether this call created it."""
    deadline = time.monotonic() + runtime.daemon_timeout()
    while time.monotonic() < deadline:
        raise_if_cancelled()
        with explained(f"use the group's page {quote(str(path))}"), _open_own(path) as fd:
            with _locked(fd) as locked:
                if locked and (found := _join_or_remove(path, fd, label, rank)):
                    return found
            if not locked:
                time.sleep(0.001)
    raise BarrierError(
        f"a process that is joining group {quote(label.name)} still holds the lock on "
        f"{quote(str(path))}: resume it, or end it"
    )


def remove_if_over(path: Path) -> None:
    """Remove a page that is broken or abandoned. If it is locked, the lock's holder does so."""
    with suppress(OSError), _opened(path, os.O_RDONLY) as fd, _locked(fd) as locked:
        if locked and _is_over(Page.open(fd, live=False)):
            path.unlink()


def show(directory: Path) -> Iterator[GroupStats]:
    """Yield the groups that this user may see, and remove the pages whose ranks have all died."""
    for path in _sweep(directory / _SUBDIRECTORY):
        with suppress(OSError, IndexError), _opened(path, os.O_RDONLY) as fd:
            if page := Page.open(fd, live=False):
                yield page.stats()


def node_of(path: Path) -> str:
    """Return an id for this node's part of a group, which differs on every other machine."""
    status = path.parent.stat()
    return f"{os.uname().nodename[:64]!a}/{status.st_dev}/{status.st_ino}/{path.name}"[-MAX_NAME:]


def _join_or_remove(path: Path, fd: int, label: GroupStats, rank: int) -> tuple[Page, bool] | None:
    if new := not os.fstat(fd).st_size:
        _let_the_daemon_read(path, fd)
        try:
            Page.create(fd, label)
        except OSError:
            path.unlink()
            raise
    page = Page.open(fd, live=True)
    if page is None or (not new and _is_over(page)):
        path.unlink()
        return None
    if page.size != label.size:
        raise protocol.as_error(
            protocol.wrong_size(protocol.title(label.name), label.size, page.size)
        )
    if not page.state.join(rank):
        raise protocol.as_error(protocol.ranks_are_taken(protocol.title(label.name), [rank]))
    page.record_pid(rank)
    if new:
        _sweep(path.parent)
    return page, new


def _is_over(page: Page | None) -> bool:
    return page is None or bool(page.failure() or page.deaths()) or page.is_abandoned()


def _sweep(directory: Path) -> list[Path]:
    """Remove the pages that killed ranks have left behind, and return the other pages."""
    kept = []
    with suppress(OSError), os.scandir(directory) as entries:
        for entry in itertools.islice(entries, MAX_SHOWN):
            if entry.name.endswith(_SUFFIX) and not _remove_if_abandoned(Path(entry)):
                kept.append(Path(entry))
    return [path for path in kept if path.name.startswith(_boot())]


def _remove_if_abandoned(path: Path) -> bool:
    def is_abandoned(fd: int) -> bool:
        # The page is from an earlier boot, so no kernel has marked its ranks as dead.
        if not path.name.startswith(_boot()):
            return os.fstat(fd).st_mtime < time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        page = Page.open(fd, live=False)
        return page is None or page.is_abandoned()

    with suppress(OSError), _opened(path, os.O_RDONLY) as fd:
        if is_abandoned(fd):  # It checks before locking too, so that it never delays a live group.
            with _locked(fd) as locked:
                if locked and is_abandoned(fd):
                    path.unlink()
                    return True
    return False


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    fd = os.open(path, flags | _SAFE_OPEN_FLAGS, 0o600)
    try:
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            raise OSError(0, "it is not a regular file")
        yield fd
    finally:
        os.close(fd)


@contextlib.contextmanager
def _open_own(path: Path) -> Iterator[int]:
    with _opened(path, os.O_RDWR | os.O_CREAT) as fd:
        if (owner := os.fstat(fd).st_uid) != os.geteuid():
            raise PermissionDeniedError(
                f"the group's page {quote(str(path))} belongs to uid {owner}: have it removed"
            )
        yield fd


@contextlib.contextmanager
def _locked(fd: int) -> Iterator[bool]:
    """Try to lock the file. Yield False if another process has locked or removed it."""
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            locked = os.fstat(fd).st_nlink > 0
        except BlockingIOError:
            locked = False
        yield locked
    finally:
        # Closing would not unlock it, since a mapping or a child may share the descriptor.
        fcntl.flock(fd, fcntl.LOCK_UN)


def _let_the_daemon_read(path: Path, fd: int) -> None:
    """Let the daemon's user read the page. If that fails, the group works but is not listed."""
    daemon, anyone = path.parent.stat().st_uid, 0xFFFFFFFF
    if daemon not in (0, os.geteuid()):
        # A tag, rights and an id for the owner, the daemon, the group, the mask and the others.
        rules = (1, 6, anyone), (2, 4, daemon), (4, 0, anyone), (16, 4, anyone), (32, 0, anyone)
        acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *rule) for rule in rules)
        with suppress(OSError):
            os.setxattr(fd, "system.posix_acl_access", acl)


@functools.cache
def boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except FileNotFoundError:  # An older gVisor has only the time of its start.
        return f"{int(Path('/proc/stat').read_text().partition('btime')[2].split()[0]):08x}"


def _boot() -> str:
    return boot_id()[:8]
