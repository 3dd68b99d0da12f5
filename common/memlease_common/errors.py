"""The error classes, each with the reason and the gRPC status that identify it in a response."""

import contextlib
import errno
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

from memlease_common.signals import is_from_handler, raise_if_from_handler


class Error(Exception):
    """The base class of memlease's errors. A plain `Error` means a driver failure or a bug."""

    _reason: ClassVar[str] = "INTERNAL"
    _status: ClassVar[str] = "INTERNAL"
    _is_response = False

    def _metadata(self) -> dict[str, str]:
        return {}

    @classmethod
    def _from_metadata(cls, message: str, metadata: Mapping[str, str]) -> Self:
        return cls(message)


class InvalidArgumentError(Error, ValueError):
    """An argument or a setting is invalid. Programs catch this as a `ValueError`."""

    _reason = _status = "INVALID_ARGUMENT"


class NotFoundError(Error):
    """The name, device or id does not exist."""

    _reason = _status = "NOT_FOUND"

    @classmethod
    def _from_metadata(cls, message: str, metadata: Mapping[str, str]) -> "NotFoundError":
        return PossibleLossError(message) if "possibly_lost" in metadata else cls(message)


class AlreadyExistsError(Error):
    """The name or rank is taken."""

    _reason = _status = "ALREADY_EXISTS"


class InUseError(Error):
    """The memory is in use, so it cannot be moved now."""

    _reason, _status = "IN_USE", "FAILED_PRECONDITION"


class PermissionDeniedError(Error):
    """The daemon or the memory belongs to another user."""

    _reason = _status = "PERMISSION_DENIED"


class DaemonUnavailableError(Error):
    """The daemon did not answer in time, or the lease has ended."""

    _reason, _status = "DAEMON_UNAVAILABLE", "UNAVAILABLE"


class DaemonSilentError(DaemonUnavailableError):
    """The daemon is running but does not answer, so there is no restart to wait for."""


class DataLossError(Error):
    """Stored bytes are gone or damaged."""

    _reason = _status = "DATA_LOSS"


class PossibleLossError(NotFoundError, DataLossError):
    """The name does not exist, and may have been among values that were lost with their names."""

    def _metadata(self) -> dict[str, str]:
        return {"possibly_lost": "true"}


class BarrierError(Error):
    """A barrier failed. `missing_ranks` lists the ranks that did not arrive."""

    _reason, _status = "BARRIER_BROKEN", "ABORTED"

    def __init__(self, message: str, missing_ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.missing_ranks = list(missing_ranks)

    def _metadata(self) -> dict[str, str]:
        return {"missing_ranks": json.dumps(self.missing_ranks, separators=(",", ":"))}

    @classmethod
    def _from_metadata(cls, message: str, metadata: Mapping[str, str]) -> Self:
        return cls(message, json.loads(metadata.get("missing_ranks", "[]")))


class Holder(NamedTuple):
    """One holder of memory: a process's lease, or a buffer that belongs to its tenant."""

    size_bytes: int
    tenant: str
    pid: int | None = None
    buffer: str | None = None


class OutOfMemoryError(Error, MemoryError):
    """A request does not fit, even after the daemon has freed what it could.

    `cause` names the limit that was reached: "capacity", "quota", "tier" or "descriptors".
    `free_bytes` is what was left under that limit. `holders` lists who has the memory, largest
    first. `silent_pids` lists the processes that were asked for memory and did not answer.
    `pinning_pids` lists those that keep the buffers among the holders in memory.
    """

    _reason, _status = "OUT_OF_MEMORY", "RESOURCE_EXHAUSTED"
    _FIELDS = ("requested_bytes", "free_bytes", "holders", "silent_pids", "pinning_pids")

    def __init__(
        self,
        message: str,
        cause: str = "capacity",
        requested_bytes: int = 0,
        free_bytes: int = 0,
        holders: Sequence[Holder] = (),
        silent_pids: Sequence[int] = (),
        pinning_pids: Sequence[int] = (),
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.requested_bytes = requested_bytes
        self.free_bytes = free_bytes
        self.holders = [Holder(*holder) for holder in holders]
        self.silent_pids = list(silent_pids)
        self.pinning_pids = list(pinning_pids)

    def _metadata(self) -> dict[str, str]:
        values = {field: getattr(self, field) for field in self._FIELDS}
        values["holders"] = [holder._asdict() for holder in self.holders]
        encoded = {field: json.dumps(value) for field, value in values.items()}
        return {"cause": self.cause, **encoded}

    @classmethod
    def _from_metadata(cls, message: str, metadata: Mapping[str, str]) -> Self:
        values = {field: json.loads(metadata[field]) for field in cls._FIELDS if field in metadata}
        values["holders"] = [Holder(*map(each.get, Holder._fields)) for each in values["holders"]]
        return cls(message, metadata["cause"], **values)


_BY_REASON = {kind._reason: kind for kind in Error.__subclasses__()}


def from_wire(reason: str, message: str, metadata: Mapping[str, str]) -> Error:
    """Return the exception for a response's reason. An unknown reason gives a plain `Error`."""
    error = _BY_REASON.get(reason, Error)._from_metadata(message, metadata)
    error._is_response = True
    return error


def is_refusal(error: BaseException) -> bool:
    """Return whether a caught exception is a daemon's refusal, which has granted nothing.

    An internal error, or a shortage of descriptors, can also come after a grant.
    """
    if not (isinstance(error, Error) and error._is_response) or is_from_handler(error):
        return False
    return type(error) is not Error and getattr(error, "cause", "") != "descriptors"


def quote(text: object) -> str:
    """Format a user's value for a message. It is escaped, and cut short if it is long."""
    shown = repr(text)
    return shown if len(shown) <= 300 else shown[:300] + "..."


def nearest(word: str, right: Iterable[str]) -> str:
    import difflib

    return difflib.get_close_matches(word, right, n=1, cutoff=0)[0]


def one_of(text: str, words: Sequence[str]) -> str:
    if (word := text.lower()) not in words:
        raise ValueError(f"choose one of {', '.join(words)}. Did you mean {nearest(word, words)}?")
    return word


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    """Turn an `OSError` into a memlease error that says "cannot {doing}"."""
    try:
        yield
    except OSError as error:
        raise_if_from_handler()
        message = f"cannot {doing}: {error.strerror}"
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise OutOfMemoryError(message, "descriptors") from error
        if error.errno in (errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OutOfMemoryError(message) from error
        raise Error(message) from error
