"""Listing, loading, saving and deleting buffers."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from memlease_common.errors import NotFoundError
from memlease_common.units import format_size
from memlease_common.v1 import memory_pb2 as pb
from memlease_common.v1.buffer_pb2 import Buffer
from memlease_common.v1.stats_pb2 import GetStatsRequest
from memlease_common.wire import BUFFER_STATES, check_name, list_all
from memlease_server.cli.daemons import Daemon, Directory, Json, Tenant
from memlease_server.cli.output import plain, print_json, print_table, progress_bar

_File = Annotated[Path, typer.Argument(help="A .safetensors or .npy file.")]


def ls(
    runtime_dir: Directory = None,
    tenant: Tenant = None,
    json: Json = False,
    lost: Annotated[bool, typer.Option("--lost", help="List what a restart has lost.")] = False,
) -> None:
    """List the published buffers."""
    daemon = Daemon(runtime_dir, tenant)
    found = list(list_all(daemon.call, lost))
    if json:
        print_json(pb.ListBuffersResponse(buffers=found))
        return
    stats = daemon.call("GetStats", GetStatsRequest())
    names = {each.uuid: each.name for each in stats.devices}
    print_table(
        "NAME SIZE DEVICE STATE LASTS",
        (
            (b.name, b.size_bytes, names.get(b.device, b.device), BUFFER_STATES[b.state], _lasts(b))
            for b in found
        ),
    )
    labels = {each.tenant for each in stats.tenants if each.uid == os.geteuid()}
    if others := sorted(labels - {daemon.tenant, str(os.geteuid())}):
        print(f"--tenant lists the buffers of: {plain(', '.join(others))}", file=sys.stderr)


def _lasts(buffer: Buffer) -> str:
    if buffer.HasField("ttl_seconds"):
        return f"{buffer.ttl_seconds:.0f} s more"
    return "until deleted" if buffer.persistent else "with its creator"


def rm(names: list[str], runtime_dir: Directory = None, tenant: Tenant = None) -> None:
    """Delete buffers. Processes that have a view keep its bytes."""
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
    name: str,
    file: _File,
    device: Annotated[str, typer.Option(help="Where it goes, such as gpu0.")] = "cpu",
    replace: Annotated[bool, typer.Option("--replace", help="Take the name over.")] = False,
    runtime_dir: Directory = None,
    tenant: Tenant = None,
) -> None:
    """Load a file into a new buffer."""
    from memlease import Client
    from memlease._internal.buffers import sharing
    from memlease_server.cli import files

    value = files.load(file)
    with (
        Client(Daemon(runtime_dir).directory, tenant=tenant) as client,
        progress_bar(name, files.size_of(value)) as advance,
    ):
        buffer = sharing.put(
            client._connector, name, value, device=device, replace=replace, progress=advance
        )
    print(f"put {format_size(buffer.size)} on {buffer.device} as {plain(name)}")


def get(name: str, file: _File, runtime_dir: Directory = None, tenant: Tenant = None) -> None:
    """Save a buffer to a file: a dict of arrays as .safetensors, or an array as either."""
    from memlease import Client
    from memlease._internal.buffers import sharing
    from memlease_server.cli import files

    files.check_suffix(file)
    with Client(Daemon(runtime_dir).directory, tenant=tenant) as client:
        value = sharing.get_on_host(client._connector, name)
        files.save(file, name, value)
    print(f"wrote {format_size(files.size_of(value))} to {plain(str(file))}")
