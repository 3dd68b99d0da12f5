"""Which daemon a command speaks to. No command starts one unasked."""

from pathlib import Path
from typing import Annotated, Any

import typer
from google.protobuf.message import Message

from memlease_common import runtime
from memlease_common.errors import DaemonUnavailableError
from memlease_common.transport.local import LocalTransport
from memlease_common.users import own_label_or_tenant

Directory = Annotated[
    str | None,
    typer.Option(
        "--runtime-dir",
        "--address",
        metavar="DIR",
        help="The daemon's runtime directory. By default MEMLEASE_ADDRESS, or the one that runs.",
    ),
]
Tenant = Annotated[
    str | None,
    typer.Option(
        metavar="LABEL",
        help="Whose names are meant; by default MEMLEASE_TENANT. "
        "An administrator may say USER/ or USER/LABEL.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print protobuf JSON.")]


def locate(directory: str | None) -> Path:
    found = runtime.given_address(directory) or runtime.find_daemon()
    if found is None:
        raise DaemonUnavailableError(
            "no daemon is running: start one with `memlease serve`, or give --runtime-dir"
        )
    return found


class Daemon:
    """Calls that need no lease."""

    def __init__(self, directory: str | None, tenant: str | None = "") -> None:
        self.directory, self.tenant = locate(directory), runtime.given_tenant(tenant)
        self.link = LocalTransport(self.directory, own_label_or_tenant(self.tenant))
        self.link.reach(self.link.timeout if runtime.is_locked(self.directory) else 0)

    def call(self, method: str, request: Message) -> Any:
        return self.link.call(method, request, [])
