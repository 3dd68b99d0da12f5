"""Keeping shared memory alive for a forked child, which has its parent's arrays but no lease.

The parent keeps a reference to each shared object that was alive at the fork, so that its memory is
neither reused nor moved. The two processes share a file with one flag for each object, and the
child sets the flag when it drops the object. A child that forks does the same for its own child.

The child's mapping of the file holds a BSD lock, and its descendants inherit the mapping. The lock
is therefore free once all of them have exited or called exec, even if they close every descriptor.
"""

import ctypes
import fcntl
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable

from memlease_common import fork, signals
from memlease_common.drivers import pages
from memlease_common.errors import Error
from memlease_common.registry import Registry
from memlease_common.tasks import spawn

_POLL_SECONDS = 0.05
_MFD_CLOEXEC = 1

_memfd_create = ctypes.CDLL(None).memfd_create  # conda's Python has no os.memfd_create.


class _Child:
    """The objects that are kept alive for one forked child, and their shared flags."""

    def __init__(self, things: Iterable[object]) -> None:
        self.kept = dict(enumerate(things))
        self._flags = bytes(len(self.kept))

    def share_flags(self) -> None:
        size, locked = len(self._flags), _memfd_create(b"memlease-fork", _MFD_CLOEXEC)
        try:
            os.ftruncate(locked, size)
            fcntl.flock(locked, fcntl.LOCK_SH)
            # Reopen the file, because a duplicate descriptor would share the lock.
            self._fd = os.open(f"/proc/self/fd/{locked}", os.O_RDONLY)
            weakref.finalize(self, os.close, self._fd).atexit = False
            self._address = pages.map_shared(locked, size, writable=True)
        finally:
            os.close(locked)

    def unmap_flags(self) -> None:
        pages.unmap(self._address, len(self._flags))

    def report_drops(self) -> None:
        """Set each object's flag when the object is collected. The child calls this."""
        flags, pid = pages.window(self._address, len(self._flags)), os.getpid()

        def report(index: int) -> None:
            if os.getpid() == pid:  # A grandchild must not set its parent's flags.
                flags[index] = 1

        for index, thing in self.kept.items():
            finaliser = _reports[id(thing)] = weakref.finalize(thing, report, index)
            finaliser.atexit = False

    def release_dropped(self) -> None:
        with signals.suppress(OSError):
            if (flags := os.pread(self._fd, len(self._flags), 0)) != self._flags:
                for index in list(self.kept):
                    if flags[index]:
                        self.kept.pop(index, None)
                self._flags = flags
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.kept.clear()


class _Forking(threading.local):
    child: _Child | None = None


_forking = _Forking()
_children: set[_Child] = set()
_unwatched: list[_Child] = []
_inherited: Registry[object] = Registry()  # The objects that the parent keeps for this process.
_reports: dict[int, Callable[[], object]] = {}  # Each tells the parent of a drop, by object id.
_polling = threading.Lock()  # Held while a thread polls. It is never waited for.


def keep_for_child(things: Iterable[object]) -> None:
    """Keep these objects alive for the child that is about to be forked."""
    child = _Child({id(thing): thing for thing in [*things, *_inherited.alive()]}.values())
    if not child.kept:
        return
    try:
        child.share_flags()
    except (OSError, Error):  # Without flags the objects leak, which is at least safe.
        _unwatched.append(child)
    else:
        _forking.child = child


def release_dropped() -> None:
    """Drop the objects that no child uses any more. It never blocks, and is thread-safe."""
    for child in list(_children):
        child.release_dropped()
        if not child.kept:
            _children.discard(child)


def report_drop(thing: object) -> None:
    """Tell the parent that this child no longer uses an inherited object's memory."""
    if report := _reports.pop(id(thing), None):
        report()


def is_kept(thing: object) -> bool:
    """Return whether a forked child may still be using the object."""
    release_dropped()
    children = [*_children, *_unwatched]
    return any(kept is thing for child in children for kept in list(child.kept.values()))


def _watch_child() -> None:
    child, _forking.child = _forking.child, None
    if child:
        child.unmap_flags()
        _children.add(child)
        if _polling.acquire(blocking=False):
            spawn(_poll)


def _poll() -> None:
    while True:
        while _children:
            time.sleep(_POLL_SECONDS)
            release_dropped()
        _polling.release()
        # Another thread may have just forked.
        if not (_children and _polling.acquire(blocking=False)):
            return


def _report_drops() -> None:
    global _polling
    _polling = threading.Lock()
    _reports.clear()
    child, _forking.child = _forking.child, None
    if child:
        child.report_drops()
        _children.add(child)
    # Drop the copied references, so that only the child's own arrays keep objects alive.
    for each in *_children, *_unwatched:
        _inherited.update({id(thing): thing for thing in each.kept.values()})
        each.kept.clear()
    _children.clear()
    _unwatched.clear()


# A child may outlive this interpreter, whose shutdown would otherwise drop the kept objects.
ctypes.pythonapi.Py_IncRef(ctypes.py_object((_children, _unwatched)))
fork.register(fork.InParent.WATCH_CHILD, _watch_child)
fork.register(fork.InChild.REPORT_DROPS, _report_drops)
