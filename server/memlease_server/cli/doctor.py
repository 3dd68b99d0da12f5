"""`memlease doctor`."""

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
from memlease_common.v1.stats_pb2 import GetStatsRequest, GetStatsResponse
from memlease_server import config
from memlease_server.cli.daemons import Daemon, Directory
from memlease_server.cli.output import plain

_LEAST_BINDINGS = 12, 9, 1
_ENOUGH_DESCRIPTORS = 16_384
_ENOUGH_DISK = 1 << 30


class Finding(NamedTuple):
    verdict: str  # "ok", "warn" or "FAIL".
    subject: str
    text: str
    remedy: str = ""


def doctor(
    runtime_dir: Directory = None,
    config_file: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="The daemon's settings.")
    ] = None,
) -> None:
    """Check the driver, bindings, limits, permissions and directories. Exit with 1 on a failure."""
    failed = False
    for verdict, subject, text, remedy in _examine(runtime_dir, config_file):
        print(f"{verdict:<5} {subject:<11} {plain(text)}")
        if remedy:
            print(f"{'':<17} -> {plain(remedy)}")
        failed |= verdict == "FAIL"
    raise typer.Exit(failed)


def _examine(runtime_dir: str | None, config_file: Path | None) -> Iterator[Finding]:
    try:
        settings = config.load(config_file, {}, os.environ)
    except Error as error:
        yield Finding("FAIL", "settings", str(error), "correct it")
        settings = config.Settings()
    yield from _cuda_findings()
    yield _descriptors()
    directory, books = runtime.given_address(runtime_dir), None
    try:
        chosen = settings.runtime_dir != runtime.user_runtime_dir()
        directory = directory or (None if chosen else runtime.find_daemon()) or settings.runtime_dir
        wire.socket_path(directory)
        if (directory / wire.LOCAL_SOCKET).exists() or runtime.is_locked(directory):
            books = Daemon(str(directory)).call("GetStats", GetStatsRequest())
    except (Error, OSError) as error:
        yield Finding("FAIL", "daemon", str(error), "see its log, and who may enter the directory")
    else:
        yield _runtime_dir(directory, books)
        yield from _daemon(books)
    swap_dir = Path(books.swap_files).parent if books else settings.swap_path
    if books and books.shared and not os.access(swap_dir, os.W_OK):
        yield Finding("ok", "swap", f"{swap_dir} is the daemon's: run this as its user to check it")
        return
    yield from _swap(swap_dir, books)
    if settings.state_dir and (trouble := _why_unwritable(settings.state_path)):
        yield Finding("FAIL", "state", trouble, "make it writable, or choose another --state-dir")


def _cuda_findings() -> Iterator[Finding]:
    if not cuda.has_driver():
        remedy = "for GPUs, install the driver, or give the container the GPU"
        yield Finding("warn", "driver", "there is no libcuda.so.1: the host only", remedy)
        return
    try:
        version = importlib.metadata.version("cuda-bindings")
    except importlib.metadata.PackageNotFoundError:
        yield Finding("FAIL", "bindings", "cuda-bindings is missing", cuda.INSTALL_ADVICE)
        return
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _LEAST_BINDINGS:
        text = f"cuda-bindings {version} holds the GIL while it waits for the GPU, and can deadlock"
        yield Finding("FAIL", "bindings", text, cuda.INSTALL_ADVICE)
    else:
        yield Finding("ok", "bindings", f"cuda-bindings {version}")
    if not cuda.gpus():
        remedy = f"see that nvidia-smi works as this user, and {cuda.INSTALL_ADVICE}"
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
        text = "neither CuPy nor PyTorch is here, so there are no arrays on a GPU"
        yield Finding("warn", "bindings", text, f"for workers, {cuda.INSTALL_ADVICE}")


def _descriptors() -> Finding:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    text = f"a process may have {hard} descriptors, and each host buffer takes one of the daemon's"
    if hard >= _ENOUGH_DESCRIPTORS:
        return Finding("ok", "limits", text)
    return Finding("warn", "limits", text, "raise `ulimit -Hn`, or the unit's LimitNOFILE")


def _runtime_dir(directory: Path, books: GetStatsResponse | None) -> Finding:
    if books is None and (trouble := _why_unwritable(directory)):
        return Finding("FAIL", "permissions", trouble, "choose another --runtime-dir")
    if directory.exists() and directory.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        text = f"others may write to {directory}, and so could pose as the daemon"
        return Finding("warn", "permissions", text, f"chmod go-w {directory}")
    return Finding("ok", "permissions", f"the runtime directory is {directory}")


def _daemon(books: GetStatsResponse | None) -> Iterator[Finding]:
    if books is None:
        yield Finding("warn", "daemon", "none is running", "`memlease serve`")
        return
    yield Finding("ok", "daemon", f"pid {books.daemon_pid} serves, release {books.version}")
    ours = importlib.metadata.version("memlease")
    for verdict, trouble, text, remedy in (
        ("warn", books.version != ours, f"this is release {ours}", "upgrade the older one"),
        (
            "warn",
            not books.kept,
            "if it dies, buffers that nobody holds are lost",
            "start it without --no-supervise",
        ),
        (
            "FAIL",
            books.catalogue_error,
            f"its catalogue cannot be written: {books.catalogue_error}",
            "make room in the state directory",
        ),
        (
            "warn",
            books.lost_buffer_count,
            f"{books.lost_buffer_count} buffers were lost in a restart",
            "see `memlease ls --lost`, and put or delete them",
        ),
        (
            "warn",
            books.descriptors_left < 100,
            f"it has {books.descriptors_left} descriptors left",
            "delete host buffers, or restart it with a higher limit",
        ),
    ):
        if trouble:
            yield Finding(verdict, "daemon", text, remedy)


def _swap(directory: Path, books: GetStatsResponse | None) -> Iterator[Finding]:
    from memlease_server.backends.disk import is_in_memory

    if trouble := _why_unwritable(directory):
        yield Finding("FAIL", "swap", trouble, "make it writable, or choose another --swap-dir")
        return
    free = shutil.disk_usage(_nearest(directory)).free
    text = f"{directory} has {format_size(free)} free"
    if is_in_memory(_nearest(directory)):
        text = f"{directory} is on tmpfs, so swapping frees no host memory"
        yield Finding("warn", "swap", text, "choose a --swap-dir on a disk")
    elif free < _ENOUGH_DISK:
        yield Finding("warn", "swap", text, "make room, or choose another --swap-dir")
    else:
        yield Finding("ok", "swap", text)
    if books:
        own = Path(books.swap_files).name
        orphaned_heap = [
            path for path in directory.glob("*.swap") if not fnmatch.fnmatch(path.name, own)
        ]
        for prefix in sorted({path.name.partition("-")[0] for path in orphaned_heap})[:10]:
            text = f"{directory}/{prefix}-*.swap are not this daemon's"
            yield Finding(
                "warn", "swap", text, "remove them if the daemon that wrote them will not run again"
            )


def _nearest(directory: Path) -> Path:
    return next(each for each in (directory, *directory.parents) if os.path.exists(each))


def _why_unwritable(directory: Path) -> str:
    try:
        with tempfile.TemporaryFile(dir=_nearest(directory), buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return f"cannot write to {directory}: {error.strerror}"
    return ""
