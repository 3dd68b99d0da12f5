"""`memlease doctor`: checks that this machine is set up to run the daemon."""

import fnmatch
import importlib.metadata
import importlib.util
import os
import re
import resource
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from memlease_common import runtime, wire
from memlease_common.drivers import cuda
from memlease_common.errors import Error
from memlease_common.units import format_size
from memlease_common.v1.stats_pb2 import GetStatsResponse
from memlease_server import config
from memlease_server.cli.daemons import Daemon, RuntimeDirOption
from memlease_server.cli.output import printable

_MIN_BINDINGS_VERSION = 12, 9, 1
_ENOUGH_DESCRIPTORS = 16_384
_ENOUGH_DISK = 1 << 30


class Finding(NamedTuple):
    """The result of one check, with advice on how to fix a problem."""

    status: str  # "ok", "warn" or "FAIL".
    subject: str
    text: str
    remedy: str = ""


def doctor(
    runtime_dir: RuntimeDirOption = None,
    config_file: Annotated[
        Path | None,
        typer.Option(
            "--config",
            metavar="FILE",
            help="The daemon's TOML settings file, to check as well. Default: $MEMLEASE_CONFIG.",
        ),
    ] = None,
) -> None:
    """Check the GPU driver, CUDA bindings, limits, permissions and directories.

    Each problem is printed with advice on how to fix it. The exit status is 1 if a check fails.
    """
    failed = False
    for status, subject, text, remedy in _run_checks(runtime_dir, config_file):
        print(f"{status:<5} {subject:<11} {printable(text)}")
        if remedy:
            print(f"{'':<17} -> {printable(remedy)}")
        failed |= status == "FAIL"
    raise typer.Exit(failed)


def _run_checks(runtime_dir: str | None, config_file: Path | None) -> Iterator[Finding]:
    try:
        settings = config.load(config_file, {}, os.environ)
    except Error as error:
        yield Finding("FAIL", "settings", str(error), "correct the setting")
        settings = config.Settings()
    yield from _check_cuda()
    yield _check_descriptor_limit()
    directory, stats = runtime.given_address(runtime_dir), None
    try:
        is_configured = settings.runtime_dir != runtime.user_runtime_dir()
        directory = (
            directory or (None if is_configured else runtime.find_daemon()) or settings.runtime_dir
        )
        wire.socket_path(directory)
        if (directory / wire.LOCAL_SOCKET).exists() or runtime.is_locked(directory):
            stats = Daemon(str(directory)).stats()
    except (Error, OSError) as error:
        yield Finding(
            "FAIL",
            "daemon",
            str(error),
            "check the daemon's log, and the permissions of its runtime directory",
        )
    else:
        yield _check_runtime_dir(directory, stats)
        yield from _check_daemon(stats)
    swap_dir = Path(stats.swap_files).parent if stats else settings.swap_path
    if stats and stats.shared and not os.access(swap_dir, os.W_OK):
        yield Finding(
            "ok",
            "swap",
            f"{swap_dir} belongs to the daemon's user: run this command as that user to check it",
        )
        return
    yield from _check_swap_dir(swap_dir, stats)
    if settings.state_dir and (problem := _why_unwritable(settings.state_path)):
        yield Finding(
            "FAIL", "state", problem, "make it writable, or change `memlease serve --state-dir`"
        )


def _check_cuda() -> Iterator[Finding]:
    if not cuda.has_driver():
        remedy = "for GPUs, install the driver, or give the container the GPU"
        yield Finding(
            "warn", "driver", "there is no libcuda.so.1, so only host memory is available", remedy
        )
        return
    try:
        version = importlib.metadata.version("cuda-bindings")
    except importlib.metadata.PackageNotFoundError:
        yield Finding("FAIL", "bindings", "cuda-bindings is missing", cuda.INSTALL_ADVICE)
        return
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _MIN_BINDINGS_VERSION:
        text = f"cuda-bindings {version} holds the GIL while it waits for the GPU, and can deadlock"
        yield Finding("FAIL", "bindings", text, cuda.INSTALL_ADVICE)
    else:
        yield Finding("ok", "bindings", f"cuda-bindings {version}")
    if not cuda.gpus():
        remedy = f"check that nvidia-smi works as this user, and {cuda.INSTALL_ADVICE}"
        yield Finding("FAIL", "driver", cuda.why_no_gpus(), remedy)
    for gpu in cuda.gpus():
        if gpu.is_restricted:
            text = f"{gpu.name} is in the EXCLUSIVE_PROCESS or PROHIBITED compute mode"
            yield Finding("FAIL", "driver", text, "run `nvidia-smi -c DEFAULT`, or use MPS")
        elif gpu.can_share:
            yield Finding("ok", "driver", f"{gpu.name} is {gpu.uuid}")
        else:
            text = f"{gpu.name} cannot share virtual memory by descriptor"
            yield Finding("FAIL", "driver", text, "upgrade the driver, or leave this GPU out")
    if not any(map(importlib.util.find_spec, ("cupy", "torch"))):
        text = "neither CuPy nor PyTorch is installed, so workers cannot make GPU arrays"
        yield Finding("warn", "bindings", text, f"for workers, {cuda.INSTALL_ADVICE}")


def _check_descriptor_limit() -> Finding:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    text = f"a process may open {hard} descriptors, and the daemon needs one per host buffer"
    if hard >= _ENOUGH_DESCRIPTORS:
        return Finding("ok", "limits", text)
    return Finding("warn", "limits", text, "raise `ulimit -Hn`, or the unit's LimitNOFILE")


def _check_runtime_dir(directory: Path, stats: GetStatsResponse | None) -> Finding:
    if stats is None and (problem := _why_unwritable(directory)):
        return Finding("FAIL", "permissions", problem, "choose another --runtime-dir")
    if directory.exists() and directory.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        text = f"other users can write to {directory}, and so could pose as the daemon"
        return Finding("warn", "permissions", text, f"chmod go-w {directory}")
    return Finding("ok", "permissions", f"the runtime directory is {directory}")


def _check_daemon(stats: GetStatsResponse | None) -> Iterator[Finding]:
    if stats is None:
        yield Finding("warn", "daemon", "none is running", "start one with `memlease serve`")
        return
    yield Finding("ok", "daemon", f"pid {stats.daemon_pid} is serving, release {stats.version}")
    ours = importlib.metadata.version("memlease")
    for status, problem, text, remedy in (
        ("warn", stats.version != ours, f"this command is release {ours}", "upgrade the older one"),
        (
            "warn",
            not stats.kept,
            "if the daemon dies, the buffers that no worker has mapped are lost",
            "start it with `memlease serve --supervise`",
        ),
        (
            "FAIL",
            stats.catalogue_error,
            f"its catalogue cannot be written: {stats.catalogue_error}",
            "make room in the state directory",
        ),
        (
            "warn",
            stats.lost_buffer_count,
            f"{stats.lost_buffer_count} buffers were lost in a restart",
            "see `memlease ls --lost`, and put them again or delete them",
        ),
        (
            "warn",
            stats.descriptors_left < 100,
            f"it has {stats.descriptors_left} descriptors left",
            "delete host buffers, or restart it with a higher limit",
        ),
    ):
        if problem:
            yield Finding(status, "daemon", text, remedy)


def _check_swap_dir(directory: Path, stats: GetStatsResponse | None) -> Iterator[Finding]:
    from memlease_server.backends.disk import is_in_memory

    if problem := _why_unwritable(directory):
        yield Finding(
            "FAIL", "swap", problem, "make it writable, or change `memlease serve --swap-dir`"
        )
        return
    free = shutil.disk_usage(_nearest_existing(directory)).free
    text = f"{directory} has {format_size(free)} free"
    if is_in_memory(_nearest_existing(directory)):
        text = f"{directory} is on tmpfs, so swapping frees no host memory"
        yield Finding("warn", "swap", text, "point `memlease serve --swap-dir` at a disk")
    elif free < _ENOUGH_DISK:
        yield Finding("warn", "swap", text, "make room, or change `memlease serve --swap-dir`")
    else:
        yield Finding("ok", "swap", text)
    if stats:
        own = Path(stats.swap_files).name
        foreign_files = [
            path for path in directory.glob("*.swap") if not fnmatch.fnmatch(path.name, own)
        ]
        for prefix in sorted({path.name.partition("-")[0] for path in foreign_files})[:10]:
            text = f"{directory}/{prefix}-*.swap belong to another daemon"
            yield Finding(
                "warn", "swap", text, "remove them if the daemon that wrote them will not run again"
            )


def _nearest_existing(directory: Path) -> Path:
    return next(each for each in (directory, *directory.parents) if os.path.exists(each))


def _why_unwritable(directory: Path) -> str:
    """Return the reason why a file cannot be written in `directory`, or "" if one can."""
    try:
        with tempfile.TemporaryFile(dir=_nearest_existing(directory), buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return f"cannot write to {directory}: {error.strerror}"
    return ""
