"""`memlease run`."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from memlease_common.devices import HOST
from memlease_common.errors import quote
from memlease_common.quota import (
    EVERY_DEVICE,
    EVERY_GPU,
    Quota,
    format_quota,
    parse_quota,
    tightest,
)
from memlease_common.runtime import given_address
from memlease_common.units import read_variable
from memlease_server.cli.daemons import Directory


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    quota: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Caps each process on each GPU or, with no GPU, on the host. "
            "To name devices, write gpu=8GiB,cpu=32GiB.",
        ),
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    priority: Annotated[
        int | None, typer.Option(metavar="N", help="Higher moves out later.")
    ] = None,
    numpy: Annotated[
        bool, typer.Option("--numpy", help="Serve NumPy's arrays though the host is not capped.")
    ] = False,
    runtime_dir: Directory = None,
) -> None:
    """Run a Python program, and its children, with PyTorch, CuPy and NumPy under the daemon."""
    import memlease
    from memlease._internal.connector import by_uuid
    from memlease._internal.lease.room import room

    # A mistake is better shown here than at the program's first allocation.
    has_gpu = memlease.device.is_cuda_available()
    bare = EVERY_GPU if has_gpu else HOST
    inherited = read_variable(os.environ, "MEMLEASE_QUOTA", lambda text: _read_quota(text, bare))
    caps = by_uuid(tightest(inherited or {}, {} if quota is None else _read_quota(quota, bare)))
    if caps:
        os.environ["MEMLEASE_QUOTA"] = format_quota(caps)
    with memlease.Client(runtime_dir, tenant=tenant, priority=priority or 0) as client:
        host_is_capped = room(client._connector.session(), HOST).has_quota

    hooks = ["cupy", "torch"]
    if host_is_capped or not has_gpu:
        hooks += ["numpy", "torch_cpu"]
    elif numpy:
        hooks += ["numpy"]
    site = Path(memlease.__file__).parent / "_internal" / "hooks" / "site"
    paths = [str(site), os.environ.get("PYTHONPATH")]
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "MEMLEASE_HOOKS": ",".join(hooks),
        "MEMLEASE_ADDRESS": given_address(runtime_dir),
        "MEMLEASE_TENANT": tenant,
        "MEMLEASE_PRIORITY": priority,
    }
    env = os.environ | {name: str(value) for name, value in settings.items() if value is not None}

    # The program takes this process's place, so signals and the exit status are its own.
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        print(f"memlease: cannot run {quote(command[0])}: {reason}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # As a shell would.


def _read_quota(text: str, bare: str) -> Quota:
    """A size with no device caps `bare`."""
    quota = parse_quota(text)
    return quota if "=" in text else {bare: quota[EVERY_DEVICE]}
