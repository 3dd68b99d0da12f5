"""`memlease run`."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

import memlease
from memlease.common.errors import quote
from memlease.common.runtime import given_address
from memlease.common.units import parse_size
from memlease_server.cli.daemons import Directory

_SITE = Path(memlease.__file__).parent / "hooks" / "site"


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", show_default=False)],
    quota: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For each process, on each device.")
    ] = None,
    tenant: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    priority: Annotated[
        int | None, typer.Option(metavar="N", help="Higher moves out later.")
    ] = None,
    numpy: Annotated[bool, typer.Option("--numpy", help="Serve NumPy's arrays too.")] = False,
    runtime_dir: Directory = None,
) -> None:
    """Run a Python program, and its children, with CuPy and PyTorch allocating from the daemon."""
    # A mistake is better shown here than at the program's first allocation.
    memlease.Client(runtime_dir, tenant=tenant, priority=priority or 0, quota=quota).close()

    limits = [each for each in (quota, os.environ.get("MEMLEASE_QUOTA", "").strip()) if each]
    paths = [str(_SITE), os.environ.get("PYTHONPATH")]
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "MEMLEASE_HOOKS": "cupy,torch,numpy" if numpy else "cupy,torch",
        "MEMLEASE_ADDRESS": given_address(runtime_dir),
        "MEMLEASE_QUOTA": min(map(parse_size, limits), default=None),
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
