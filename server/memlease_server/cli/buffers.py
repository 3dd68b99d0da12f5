"""The commands that load and save buffers: `put` and `get`."""

from pathlib import Path
from typing import Annotated

import typer

from memlease_common.errors import AlreadyExistsError
from memlease_common.units import format_size
from memlease_common.wire import check_name
from memlease_server.cli.daemons import Daemon, RuntimeDirOption, TenantOption
from memlease_server.cli.durations import parse_duration
from memlease_server.cli.output import printable, progress_bar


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
    ttl: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Delete the buffer after a time such as 90s, 1h or 7d."),
    ] = None,
    runtime_dir: RuntimeDirOption = None,
    tenant: TenantOption = None,
) -> None:
    """Load a file or a model's weights into a new buffer."""
    from memlease import Client
    from memlease._internal.buffers import writing
    from memlease_server.cli import files

    check_name(name)  # Before a long download.
    seconds = None if ttl is None else parse_duration(ttl, "--ttl")
    value, tag = files.load(source)
    with (
        Client(Daemon(runtime_dir).directory, tenant=tenant) as client,
        progress_bar(name, files.size_of(value)) as advance,
    ):
        try:
            options = writing.Options(
                device, ttl=seconds, replace=replace, tag=tag, progress=advance
            )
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
