"""Holds, as objects that release themselves.

Python's reference counts decide what is in use, and a cache is only one more reference. So to
answer a Reclaim is to drop the cache's reference: the hold goes now if it is idle, and otherwise
with its last array. No lock is needed.
"""

import contextlib
from collections.abc import Callable

from memlease._internal.lease.session import Session
from memlease_common.drivers.cuda import Gpu


class Hold:
    """Something that the lease has of the daemon, for as long as this object lives."""

    def __init__(
        self,
        session: Session,
        hold_id: int,
        gpu: Gpu | None = None,
        undo: Callable[[], None] | None = None,
    ) -> None:
        """`undo` runs before the release, and after any work that `gpu` has in hand."""
        forks, steps = session.forks, [undo] if undo else []

        def release() -> None:
            with contextlib.suppress(IndexError):
                steps.pop()()  # Only once, though this may be run again.
            session.release_soon(hold_id, direct=gpu is None and session.forks != forks)

        self.session, self.hold_id, self.gpu = session, hold_id, gpu
        self._forks, self._release = forks, release
        session.jobs.watch(hold_id, self, release, gpu)

    @property
    def was_forked(self) -> bool:
        return self.gpu is None and self.session.forks != self._forks

    def release(self) -> None:
        """Now, for a hold that no GPU has work on."""
        if self.hold_id in self.session.jobs.watches:
            self._release()
            self.disown()

    def disown(self) -> None:
        """The hold has been released some other way."""
        self.session.jobs.watches.pop(self.hold_id, None)
