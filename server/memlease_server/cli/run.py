"""`memlease run`: runs an unmodified Python program with its memory managed by the daemon."""

import os
import re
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
from memlease_server.cli.daemons import RuntimeDirOption

_IGNORES_PYTHONPATH = re.compile(r"python[\d.]*( -[bBdiOPqsSuv]+)* -[bBdiOPqsSuv]*[IE]")


def run(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="COMMAND...", help="The program to run, and its arguments.", show_default=False
        ),
    ],
    quota: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Limit the memory of each process on each GPU, or on the host if there is no "
            "GPU. To set limits by device, write gpu=8GiB,cpu=32GiB.",
        ),
    ] = None,
    tenant: Annotated[
        str | None,
        typer.Option(
            metavar="LABEL",
            help="Charge the program's memory to this tenant. Default: $MEMLEASE_TENANT, or else "
            "no label.",
        ),
    ] = None,
    priority: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The program's priority. Memory with a higher priority is swapped out later.",
        ),
    ] = None,
    numpy: Annotated[
        bool,
        typer.Option(
            "--numpy",
            help="Always allocate NumPy's arrays from the daemon. Without this flag, they come "
            "from the daemon only if host memory has a quota or there is no GPU.",
        ),
    ] = False,
    share_models: Annotated[
        bool,
        typer.Option(
            "--share-models",
            help="Load each model of transformers, sentence-transformers and diffusers once on "
            "this node, and share its weights among processes.",
        ),
    ] = False,
    runtime_dir: RuntimeDirOption = None,
) -> None:
    """Run a Python program with its memory managed by the daemon.

    The PyTorch, CuPy and NumPy allocations of the program and of its child processes go through the
    daemon. For example: memlease run --quota 8GiB -- python train.py
    """
    import memlease
    from memlease._internal.connector import by_uuid
    from memlease._internal.lease.room import room

    # Check the quota and the connection now, so that a mistake is reported before the program
    # starts and not at its first allocation.
    has_gpu = memlease.device.is_cuda_available()
    default_device = EVERY_GPU if has_gpu else HOST
    inherited = read_variable(
        os.environ, "MEMLEASE_QUOTA", lambda text: _read_quota(text, default_device)
    )
    caps = by_uuid(
        tightest(inherited or {}, {} if quota is None else _read_quota(quota, default_device))
    )
    if caps:
        os.environ["MEMLEASE_QUOTA"] = format_quota(caps)
    with memlease.Client(runtime_dir, tenant=tenant, priority=priority or 0) as client:
        host_is_capped = room(client._connector.session(), HOST).has_quota

    hooks = ["cupy", "torch"]
    if host_is_capped or not has_gpu:
        hooks += ["numpy", "torch_cpu"]
    elif numpy:
        hooks += ["numpy"]
    if share_models:
        hooks += ["transformers", "diffusers"]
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

    if _IGNORES_PYTHONPATH.match(" ".join([os.path.basename(command[0]), *command[1:]])):
        print(
            "memlease: -I and -E make Python ignore PYTHONPATH, so the program keeps the "
            "frameworks' own allocators, and has no quota for them. Leave that flag out",
            file=sys.stderr,
        )

    # The program replaces this process, so it receives signals and sets the exit status directly.
    # Python ignores these two signals, and the program would inherit that.
    for ignored_by_python in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        print(f"memlease: cannot run {quote(command[0])}: {reason}", file=sys.stderr)
        # The statuses that a shell uses.
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _read_quota(text: str, default_device: str) -> Quota:
    """Parse a quota. A size that names no device applies to `default_device`."""
    quota = parse_quota(text)
    return quota if "=" in text else {default_device: quota[EVERY_DEVICE]}
