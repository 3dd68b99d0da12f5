"""The commands that list, load, save and delete buffers: `ls`, `put`, `get` and `rm`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from memlease_common.errors import AlreadyExistsError, NotFoundError
from memlease_common.units import format_size
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.v1.buffer_pb2 import Buffer
from memlease_common.wire import BUFFER_STATES, check_name, list_all
from memlease_server.cli.daemons import Daemon, JsonOption, RuntimeDirOption, TenantOption
from memlease_server.cli.output import print_json, print_table, printable, progress_bar


def ls(
    runtime_dir: RuntimeDirOption = None,
    tenant: TenantOption = None,
    json: JsonOption = False,
    lost: Annotated[
        bool,
        typer.Option(
            "--lost", help="List the buffers whose contents were lost in a restart of the daemon."
        ),
    ] = False,
) -> None:
    """List the published buffers."""
    daemon = Daemon(runtime_dir, tenant)
    found = list(list_all(daemon.call, lost))
    if json:
        print_json(pb.ListBuffersResponse(buffers=found))
        return
    stats = daemon.stats()
    names = {each.uuid: each.name for each in stats.devices}
    print_table(
        "NAME SIZE DEVICE STATE LASTS",
        (
            (
                b.name,
                b.size_bytes + sum(part.size_bytes for part in b.parts.values()),
                names.get(b.device, b.device),
                BUFFER_STATES[b.state],
                _lifetime(b),
            )
            for b in found
        ),
    )
    labels = {each.tenant for each in stats.tenants if each.uid == os.geteuid()}
    if others := sorted(labels - {daemon.tenant, str(os.geteuid())}):
        hint = f"other tenants: {', '.join(others)}. Pass --tenant to list their buffers"
        print(printable(hint), file=sys.stderr)


def _lifetime(buffer: Buffer) -> str:
    if buffer.HasField("ttl_seconds"):
        return f"{buffer.ttl_seconds:.0f} s more"
    return "until deleted" if buffer.persistent else "with its creator"


def rm(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME...", help="The names of the buffers to delete.")
    ],
    runtime_dir: RuntimeDirOption = None,
    tenant: TenantOption = None,
) -> None:
    """Delete buffers.

    A process that has a view of a deleted buffer can go on using the view.
    """
    daemon = Daemon(runtime_dir, tenant)
    missing = []
    for name in [check_name(name) for name in names]:
        try:
            daemon.call("DeleteBuffer", pb.DeleteBufferRequest(name=name))
        except NotFoundError as error:
            missing.append(str(error))
    if missing:
        raise NotFoundError("; ".join(missing))


def put(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the new buffer.")],
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A .safetensors or .npy file, a model's folder, the index of a sharded "
            "checkpoint, or OWNER/MODEL on the Hugging Face Hub.",
        ),
    ],
    device: Annotated[
        str,
        typer.Option(
            "--device",
            metavar="DEVICE",
            help="The device to put the buffer on, such as cpu or gpu0.",
        ),
    ] = "cpu",
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace any existing buffer of this name.")
    ] = False,
    runtime_dir: RuntimeDirOption = None,
    tenant: TenantOption = None,
) -> None:
    """Load a file or a model's weights into a new buffer."""
    from memlease import Client
    from memlease._internal.buffers import writing
    from memlease_server.cli import files

    check_name(name)  # Before a long download.
    value, tag = files.load(source)
    with (
        Client(Daemon(runtime_dir).directory, tenant=tenant) as client,
        progress_bar(name, files.size_of(value)) as advance,
    ):
        try:
            options = writing.Options(device, replace=replace, tag=tag, progress=advance)
            buffer = writing.put(client._connector, name, value, options)
        except AlreadyExistsError as error:
            raise AlreadyExistsError(f"{error}. To replace a buffer, use --replace") from None
    print(f"put {format_size(buffer.size)} on {buffer.device} as {printable(name)}")


def get(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name of the buffer to save.")],
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The .safetensors, .npy or .json file to write.")
    ],
    runtime_dir: RuntimeDirOption = None,
    tenant: TenantOption = None,
) -> None:
    """Save a buffer to a file.

    A .npy file holds a single array. A .safetensors file also holds nested containers of arrays,
    with any numbers and text in its metadata. A .json file holds each array as a list.
    """
    from memlease import Client
    from memlease._internal.buffers import reading
    from memlease_server.cli import files

    files.check_suffix(file, files.WRITABLE)
    with Client(Daemon(runtime_dir).directory, tenant=tenant) as client:
        value, tag = reading.get_on_host(client._connector, name)
        files.save(file, name, value, tag)
    print(f"wrote {format_size(file.stat().st_size)} to {printable(str(file))}")
