"""Telling the machine's daemon, if one runs, that a barrier has broken, for its history."""

from pathlib import Path

from memlease_common import runtime, signals
from memlease_common.errors import Error

_SECONDS = 0.2  # The rank's own error must not wait for a daemon that is stuck.


def report_failure(directory: Path, name: str, message: str) -> None:
    with signals.suppress(Error, OSError):
        if runtime.is_locked(directory):
            from memlease_common.transport.local import LocalTransport
            from memlease_common.users import own_label_or_tenant
            from memlease_common.v1.stats_pb2 import ReportBarrierRequest

            tenant = own_label_or_tenant(runtime.given_tenant(None))
            transport = LocalTransport(directory, tenant, seconds=_SECONDS)
            try:
                transport.call(
                    "ReportBarrier", ReportBarrierRequest(name=name, message=message), []
                )
            finally:
                transport.close()
