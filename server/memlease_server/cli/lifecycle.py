"""Starting the daemon, checking it, and stopping it."""

import contextlib
import logging
import math
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Annotated, Any

import typer

from memlease_common import runtime
from memlease_common.errors import (
    DaemonSilentError,
    DaemonUnavailableError,
    Error,
    InvalidArgumentError,
    quote,
)
from memlease_common.transport.local import LocalTransport
from memlease_common.units import parse_seconds
from memlease_common.v1.memory_pb2 import StopRequest, StopResponse
from memlease_common.v1.stats_pb2 import GetStatsRequest
from memlease_server import config, logs
from memlease_server import runtime_dir as runtime_dirs
from memlease_server.cli.daemons import Daemon, Directory
from memlease_server.cli.output import plain, progress_bar
from memlease_server.descriptor_store import SUPERVISOR_FD, systemd_store
from memlease_server.restart.supervisor import SIGNALS, Supervisor

_STOP_SECONDS = 600.0  # For syncing the files, once they are written.


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def serve(
    runtime_dir: Annotated[str | None, _flag("DIR", "Where the sockets and the lock go.")] = None,
    config_file: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="A TOML file of settings.")
    ] = None,
    cpu_capacity: Annotated[str | None, _flag("SIZE|N%", "By default 50% of the RAM.")] = None,
    gpu_capacity: Annotated[
        str | None, _flag("SIZE|N%", "Of each GPU. By default all but some headroom.")
    ] = None,
    pinned_capacity: Annotated[str | None, _flag("SIZE|N%", "By default 25% of the RAM.")] = None,
    swap_dir: Annotated[str | None, _flag("DIR", "By default under ~/.local/state.")] = None,
    swap_capacity: Annotated[
        str | None, _flag("SIZE|N%", "By default 50% of the free disk.")
    ] = None,
    state_dir: Annotated[
        str | None, _flag("DIR", "For the catalogue. By default the swap's.")
    ] = None,
    supervise: Annotated[
        bool | None,
        typer.Option(
            help="Restart it if it dies, and keep its buffers. By default, unless systemd does.",
            show_default=False,
        ),
    ] = None,
    metrics: Annotated[str | None, _flag("HOST:PORT", "Serve Prometheus metrics.")] = None,
    log_format: Annotated[str | None, _flag("text|json", "By default text.")] = None,
    listen: Annotated[str | None, _flag("HOST:PORT", "Serve barriers and stats on TCP.")] = None,
    group: Annotated[str | None, _flag("GROUP", "Serve its members, each as its own uid.")] = None,
    admin_group: Annotated[str | None, _flag("GROUP", "Its members may change quotas.")] = None,
    idle_exit: Annotated[str | None, _flag("SECONDS", "Stop when idle and empty so long.")] = None,
) -> None:
    """Run the daemon. Each flag is also a TOML key and a MEMLEASE_* variable."""
    flags = locals() | {"supervise": None if supervise is None else str(supervise)}
    settings = config.load(config_file, flags, os.environ)

    # A stop must wait until the daemon can save what systemd has handed it.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    import asyncio

    from memlease_server import daemon, machine

    def read() -> config.Settings:
        return config.load(config_file, flags, os.environ)

    async def run() -> None:
        try:
            status = await daemon.serve(read(), read)
        except Error as error:
            logging.getLogger("memlease").error("%s", plain(str(error)))
            status = 2 if isinstance(error, InvalidArgumentError) else 1
        # Everything is put away. A thread that is stuck in the driver must not keep us.
        sys.stderr.flush()
        os._exit(status)

    logs.start(settings.log_format)
    os.umask(0o077)
    wanted = not systemd_store() if settings.supervise is None else settings.supervise
    if wanted and SUPERVISOR_FD not in os.environ:
        machine.raise_descriptor_limit()
        raise typer.Exit(Supervisor(lambda: asyncio.run(run())).run())
    asyncio.run(run())


def health(
    runtime_dir: Directory = None,
    timeout: Annotated[
        float | None, _flag("SECONDS", "How long to wait. By default MEMLEASE_TIMEOUT, or 10.")
    ] = None,
) -> None:
    """Exit with 0 once the daemon serves, and with 1 if it does not in time."""
    seconds = runtime.daemon_timeout() if timeout is None else parse_seconds(timeout)
    directory = (
        runtime.given_address(runtime_dir) or runtime.find_daemon() or runtime.user_runtime_dir()
    )
    link = LocalTransport(directory, seconds=max(seconds, 0.5))
    deadline = time.monotonic() + seconds
    while runtime_dirs.is_stopping(directory):
        if time.monotonic() >= deadline:
            raise DaemonUnavailableError("the daemon is stopping: wait, and start another")
        time.sleep(0.01)
    link.reach(max(deadline - time.monotonic(), 0))
    pid = link.call("GetStats", GetStatsRequest(), []).daemon_pid
    print(f"serving at {plain(str(directory))}, pid {pid}")


def token(runtime_dir: Directory = None) -> None:
    """Print a token that tells a shared daemon who calls over gRPC. It lasts 24 hours."""
    print(Daemon(runtime_dir).link.issue_token())


def stop(
    runtime_dir: Directory = None,
    force: Annotated[
        bool, typer.Option("--force", help="Stop even if some buffers cannot be saved.")
    ] = False,
) -> None:
    """Save the buffers to disk, stop the daemon, and wait until it has gone."""
    daemon = Daemon(runtime_dir)
    pid = daemon.call("GetStats", GetStatsRequest()).daemon_pid
    try:
        response = _call_stop(daemon, force)
    except InvalidArgumentError as error:
        raise Error(
            f"{error} An older daemon cannot save its buffers. Upgrade it as the changelog says, "
            f"or stop it with `kill {pid}`, which loses those that are not on disk"
        ) from None
    for each in response.unsaved:
        line = f"cannot save {quote(each.name)} of tenant {each.tenant}: {each.reason}"
        print(plain(line), file=sys.stderr)
    if not response.stopped:
        raise Error(
            f"{response.unsaved_count} buffers cannot be saved, so the daemon goes on: delete "
            "them, make room for swap, or lose them with --force"
        )
    deadline = time.monotonic() + _STOP_SECONDS
    while runtime_dirs.is_stopping(daemon.directory):
        if time.monotonic() > deadline:
            raise DaemonUnavailableError(f"pid {pid} has not stopped: see its log")
        time.sleep(0.01)
    print(f"stopped pid {pid}")


def _call_stop(daemon: Daemon, force: bool) -> StopResponse:
    """Shows the progress meanwhile."""
    calling = ThreadPoolExecutor(1).submit(_ask_to_stop, daemon, force)
    with contextlib.ExitStack() as bar:
        advance, shown = None, 0
        while not wait([calling], 0.2).done:
            with contextlib.suppress(DaemonUnavailableError):
                stats = daemon.call("GetStats", GetStatsRequest())
                if stats.to_save_bytes:
                    advance = advance or bar.enter_context(
                        progress_bar("saving", stats.to_save_bytes)
                    )
                    advance(stats.saved_bytes - shown)
                    shown = stats.saved_bytes
    response: StopResponse = calling.result()
    return response


def _ask_to_stop(daemon: Daemon, force: bool) -> Any:
    """A daemon that is killed while it saves is started again, and the next one is asked."""
    deadline = math.inf
    while True:
        try:
            return daemon.call("Stop", StopRequest(force=force))
        except DaemonSilentError:
            raise
        except DaemonUnavailableError:
            deadline = min(deadline, time.monotonic() + daemon.link.timeout)
            # With no supervisor left, a daemon that comes later is not the one that was meant.
            if time.monotonic() > deadline or not runtime.is_locked(daemon.directory):
                raise
        time.sleep(0.01)
