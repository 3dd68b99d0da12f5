"""Reading memlease's errors from gRPC's rich status."""

from typing import Any

from google.rpc import error_details_pb2

from memlease_common.errors import Error, from_wire
from memlease_common.wire import ERROR_DOMAIN


def error_in(status: Any) -> Error | None:
    """Return the error in a `google.rpc.Status`, or None if no memlease server sent it."""
    info = error_details_pb2.ErrorInfo()
    for detail in status.details if status else ():
        if detail.Unpack(info) and info.domain == ERROR_DOMAIN:
            return from_wire(info.reason, status.message, info.metadata)
    return None
