"""Holds, as objects that release themselves when they are collected.

Arrays refer to the hold that they need, and the session's cache may refer to it too. When the
daemon asks for memory back, the session drops its cached reference. The hold is then released at
once if no array uses it, and otherwise when the last array is freed. No lock is needed.
"""

import contextlib
from collections.abc import Callable

from memlease._internal.lease.session import Session
from memlease_common.drivers.cuda import Gpu


class Hold:
    """One resource that the lease holds for as long as this object is alive.

    `undo` runs just before the release, once `gpu` has finished its queued work.
    """

    def __init__(
        self,
        session: Session,
        hold_id: int,
        gpu: Gpu | None = None,
        undo: Callable[[], None] | None = None,
    ) -> None:
        forks, steps = session.forks, [undo] if undo else []

        def release() -> None:
            with contextlib.suppress(IndexError):
                steps.pop()()  # `release` may run twice, but `undo` must not.
            session.release_soon(hold_id, direct=gpu is None and session.forks != forks)

        self.session, self.hold_id, self.gpu = session, hold_id, gpu
        self._forks, self._release = forks, release
        session.jobs.on_collect(hold_id, self, release, gpu)

    @property
    def was_forked(self) -> bool:
        """Whether a forked child may have inherited a mapping of this memory."""
        return self.gpu is None and self.session.forks != self._forks

    def release(self) -> None:
        """Release the hold now. No GPU may have queued work that uses it."""
        if self.hold_id in self.session.jobs.finalisers:
            self._release()
            self.detach()

    def detach(self) -> None:
        """Cancel the release on collection, for a hold that a call has released already."""
        self.session.jobs.finalisers.pop(self.hold_id, None)
