"""The commands that start, check and stop the daemon: `serve`, `health`, `token` and `stop`."""

import contextlib
import logging
import math
import os
import signal
import sys
import time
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
from memlease_common.tasks import Task, spawn
from memlease_common.transport.local import LocalTransport
from memlease_common.units import parse_seconds
from memlease_common.v1.memory_pb2 import StopRequest, StopResponse
from memlease_common.v1.stats_pb2 import GetStatsRequest
from memlease_server import config, logs
from memlease_server import runtime_dir as runtime_dirs
from memlease_server.cli.daemons import Daemon, RuntimeDirOption
from memlease_server.cli.output import printable, progress_bar
from memlease_server.descriptor_store import SUPERVISOR_FD, systemd_store_size
from memlease_server.restart.supervisor import SIGNALS, Supervisor

_STOP_SECONDS = 600.0  # How long the daemon may take to sync its files after it has written them.


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


def serve(
    runtime_dir: Annotated[
        str | None,
        _option(
            "DIR",
            "The directory for the daemon's sockets and lock file. Default: $MEMLEASE_ADDRESS, "
            "or else /tmp/memlease-UID. A batch job has its own directory.",
        ),
    ] = None,
    config_file: Annotated[
        Path | None,
        typer.Option(
            "--config",
            metavar="FILE",
            help="Read settings from this TOML file. Default: $MEMLEASE_CONFIG.",
        ),
    ] = None,
    cpu_capacity: Annotated[
        str | None,
        _option(
            "SIZE|N%",
            "How much host memory the daemon may hand out, such as 8GiB or 80%. Default: 50% of "
            "the RAM.",
        ),
    ] = None,
    gpu_capacity: Annotated[
        str | None,
        _option(
            "SIZE|N%",
            "How much of each GPU's memory the daemon may hand out. 0 leaves the GPUs alone. "
            "Default: all but 4.4 GiB, or 75% of a small GPU.",
        ),
    ] = None,
    pinned_capacity: Annotated[
        str | None,
        _option(
            "SIZE|N%",
            "How much pinned host memory may hold data that is swapped out of a GPU. Default: "
            "25% of the RAM.",
        ),
    ] = None,
    swap_dir: Annotated[
        str | None,
        _option(
            "DIR",
            "The directory for swap files. Default: under ~/.local/state, except in a batch job.",
        ),
    ] = None,
    swap_capacity: Annotated[
        str | None,
        _option(
            "SIZE|N%",
            "How much disk space the swap files may take. Default: 50% of the free space.",
        ),
    ] = None,
    state_dir: Annotated[
        str | None,
        _option(
            "DIR",
            "The directory for the catalogue, in which the daemon records its leases and buffers "
            "for a restart. Default: the swap directory.",
        ),
    ] = None,
    supervise: Annotated[
        bool | None,
        typer.Option(
            help="Run under a parent process that keeps the buffers and restarts the daemon if "
            "it dies. Default: on, unless systemd does this.",
            show_default=False,
        ),
    ] = None,
    metrics: Annotated[
        str | None,
        _option("HOST:PORT", "Serve Prometheus metrics over HTTP at this address. Default: off."),
    ] = None,
    log_format: Annotated[
        str | None,
        _option("text|json", "Write each log entry as text or as a JSON object. Default: text."),
    ] = None,
    listen: Annotated[
        str | None,
        _option(
            "HOST:PORT",
            "Also serve barriers and statistics over TCP at this address. Default: off.",
        ),
    ] = None,
    group: Annotated[
        str | None,
        _option(
            "UNIX_GROUP",
            "Share the daemon with the members of this Unix group. Each user is a separate "
            "tenant. Default: serve only the daemon's own user.",
        ),
    ] = None,
    admin_group: Annotated[
        str | None,
        _option(
            "UNIX_GROUP", "Let the members of this Unix group change quotas and act for any tenant."
        ),
    ] = None,
    idle_exit: Annotated[
        str | None,
        _option(
            "SECONDS",
            "Stop after this many seconds with no lease, buffer or request. Default: never.",
        ),
    ] = None,
) -> None:
    """Run the daemon in the foreground.

    Each setting can also come from the --config file or from an environment variable. For example,
    --cpu-capacity overrides MEMLEASE_CPU_CAPACITY, which overrides cpu_capacity in the file.
    """
    flags = locals() | {"supervise": None if supervise is None else str(supervise)}

    def read_settings() -> config.Settings:
        return config.load(config_file, flags, os.environ)

    settings = read_settings()

    # Block the signals until the daemon has its handlers. A stop before then would lose the buffers
    # whose descriptors systemd has passed to this process.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)

    import asyncio

    from memlease_server import daemon, machine

    async def run() -> None:
        try:
            status = await daemon.serve(read_settings(), read_settings)
        except Error as error:
            logging.getLogger("memlease").error("%s", printable(str(error)))
            status = 2 if isinstance(error, InvalidArgumentError) else 1
        # The daemon has shut down. Exit without joining threads, because a thread may be stuck in
        # the GPU driver.
        sys.stderr.flush()
        os._exit(status)

    logs.start(settings.log_format)
    os.umask(0o077)
    supervised = not systemd_store_size() if settings.supervise is None else settings.supervise
    if supervised and SUPERVISOR_FD not in os.environ:
        machine.raise_descriptor_limit()
        raise typer.Exit(Supervisor(lambda: asyncio.run(run())).run())
    asyncio.run(run())


def health(
    runtime_dir: RuntimeDirOption = None,
    timeout: Annotated[
        float | None,
        _option(
            "SECONDS", "How long to wait for the daemon. Default: $MEMLEASE_TIMEOUT, or else 10."
        ),
    ] = None,
) -> None:
    """Wait until the daemon is serving.

    The exit status is 0 once the daemon answers, and 1 if it does not answer in time.
    """
    seconds = runtime.daemon_timeout() if timeout is None else parse_seconds(timeout, "--timeout")
    directory = (
        runtime.given_address(runtime_dir) or runtime.find_daemon() or runtime.user_runtime_dir()
    )
    transport = LocalTransport(directory, seconds=max(seconds, 0.5))
    deadline = time.monotonic() + seconds
    while runtime_dirs.is_stopping(directory):
        if time.monotonic() >= deadline:
            raise DaemonUnavailableError(
                "the daemon is stopping: wait until it has stopped, and start another"
            )
        time.sleep(0.01)
    transport.reach(max(deadline - time.monotonic(), 0))
    pid = transport.call("GetStats", GetStatsRequest(), []).daemon_pid
    print(f"serving at {printable(str(directory))}, pid {pid}")


def token(runtime_dir: RuntimeDirOption = None) -> None:
    """Print a token that identifies you to a shared daemon over gRPC.

    The token is valid for 24 hours.
    """
    print(Daemon(runtime_dir).transport.issue_token())


def stop(
    runtime_dir: RuntimeDirOption = None,
    force: Annotated[
        bool,
        typer.Option(
            "--force", help="Stop even if some buffers cannot be saved. Those buffers are lost."
        ),
    ] = False,
) -> None:
    """Save the buffers to disk, stop the daemon, and wait until it has exited."""
    daemon = Daemon(runtime_dir)
    pid = daemon.stats().daemon_pid
    try:
        response = _stop_with_progress(daemon, force)
    except InvalidArgumentError as error:
        raise Error(
            f"{error} An older daemon cannot save its buffers. Upgrade it as the changelog says, "
            f"or stop it with `kill {pid}`, which loses the buffers that are not on disk"
        ) from None
    for each in response.unsaved:
        line = f"cannot save {quote(each.name)} of tenant {each.tenant}: {each.reason}"
        print(printable(line), file=sys.stderr)
    if not response.stopped:
        raise Error(
            f"{response.unsaved_count} buffers cannot be saved, so the daemon keeps running: "
            "delete them, make room for swap, or lose them with --force"
        )
    deadline = time.monotonic() + _STOP_SECONDS
    while runtime_dirs.is_stopping(daemon.directory):
        if time.monotonic() > deadline:
            raise DaemonUnavailableError(f"pid {pid} has not stopped: see its log")
        time.sleep(0.01)
    print(f"stopped pid {pid}")


def _stop_with_progress(daemon: Daemon, force: bool) -> StopResponse:
    """Request a stop, and show a progress bar while the daemon saves its buffers."""
    calling = Task(lambda: _request_stop(daemon, force))
    spawn(calling.run)
    with contextlib.ExitStack() as bar:
        advance, shown = None, 0
        while not calling.wait(0.2):
            with contextlib.suppress(DaemonUnavailableError):
                stats = daemon.stats()
                if stats.to_save_bytes:
                    advance = advance or bar.enter_context(
                        progress_bar("saving", stats.to_save_bytes)
                    )
                    advance(stats.saved_bytes - shown)
                    shown = stats.saved_bytes
    response: StopResponse = calling.result()
    return response


def _request_stop(daemon: Daemon, force: bool) -> Any:
    """Call Stop. If the daemon dies while it saves and is restarted, call Stop again."""
    deadline = math.inf
    while True:
        try:
            return daemon.call("Stop", StopRequest(force=force))
        except DaemonSilentError:
            raise
        except DaemonUnavailableError:
            deadline = min(deadline, time.monotonic() + daemon.transport.timeout)
            # An unlocked directory means that no supervisor is left. A daemon that starts there
            # later is unrelated, and must not be stopped.
            if time.monotonic() > deadline or not runtime.is_locked(daemon.directory):
                raise
        time.sleep(0.01)
