"""Deleting an unpublished buffer when its creator closes it, and no forked child has it."""

import contextlib
import functools
import weakref

from memlease._internal.lease import inheritance
from memlease._internal.lease.jobs import RetryLater
from memlease._internal.lease.session import Session
from memlease_common.errors import DaemonUnavailableError, NotFoundError
from memlease_common.v1.memory_pb2 import DeleteBufferRequest


class Draft:
    """A created buffer's handle has one until the buffer is published, sent or closed."""

    def __init__(self, session: Session, buffer_id: int) -> None:
        self._session, self._id = session, buffer_id
        session.handles[id(self)] = self

    def discard(self) -> None:
        """The name is free at once. A child that has the handle may still use and publish it."""
        session = self._session
        if not session.usable:  # This is a child, or the buffer has ended with the lease.
            return
        inherited = inheritance.is_kept(self)
        if inherited:
            job = functools.partial(_delete_or_retry, session, self._id, False)
            weakref.finalize(self, session.jobs.submit, job).atexit = False
        with contextlib.suppress(DaemonUnavailableError):
            if session.channel.has_daemon() and _delete(session, self._id, inherited):
                return
        session.jobs.submit(functools.partial(_delete_or_retry, session, self._id, inherited))


def _delete(session: Session, buffer_id: int, only_name: bool) -> bool:
    """False if there is no daemon."""
    request = DeleteBufferRequest(id=buffer_id, only_unpublished=True, only_name=only_name)
    try:
        return session.channel.try_call("DeleteBuffer", request)
    except NotFoundError:
        return True


def _delete_or_retry(session: Session, buffer_id: int, only_name: bool) -> None:
    if session.usable and not _delete(session, buffer_id, only_name):
        raise RetryLater
