"""Finds the daemon that a command should call, and defines the options that commands share.

Nothing here starts a daemon.
"""

from pathlib import Path
from typing import Annotated, Any

import typer
from google.protobuf.message import Message

from memlease_common import runtime
from memlease_common.errors import DaemonUnavailableError
from memlease_common.transport.local import LocalTransport
from memlease_common.users import own_label_or_tenant
from memlease_common.v1.stats_pb2 import GetStatsRequest, GetStatsResponse

RuntimeDirOption = Annotated[
    str | None,
    typer.Option(
        "--runtime-dir",
        "--address",
        metavar="DIR",
        help="The runtime directory of the daemon to use. Default: $MEMLEASE_ADDRESS, or else "
        "the directory of the running daemon.",
    ),
]
TenantOption = Annotated[
    str | None,
    typer.Option(
        metavar="LABEL",
        help="The tenant that the buffers belong to. An administrator can name another user's "
        "tenant as USER/ or USER/LABEL. Default: $MEMLEASE_TENANT, or else no label.",
    ),
]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print JSON instead of a table, in protobuf's JSON format.")
]


def locate(directory: str | None) -> Path:
    """Return the runtime directory that was given, or else the running daemon's directory."""
    found = runtime.given_address(directory) or runtime.find_daemon()
    if found is None:
        raise DaemonUnavailableError(
            "no daemon is running: start one with `memlease serve`, or pass --runtime-dir"
        )
    return found


class Daemon:
    """A connection to a running daemon, for calls that need no lease."""

    def __init__(self, directory: str | None, tenant: str | None = "") -> None:
        self.directory, self.tenant = locate(directory), runtime.given_tenant(tenant)
        self.transport = LocalTransport(self.directory, own_label_or_tenant(self.tenant))
        # A locked directory means that a daemon runs or is starting, so it is worth waiting for.
        self.transport.reach(self.transport.timeout if runtime.is_locked(self.directory) else 0)

    def call(self, method: str, request: Message) -> Any:
        return self.transport.call(method, request, [])

    def stats(self) -> GetStatsResponse:
        response: GetStatsResponse = self.call("GetStats", GetStatsRequest())
        return response
