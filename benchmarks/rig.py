"""Timing, and a daemon of one's own. The peers' environments import this too."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from figures import Median

ROOT = Path(__file__).resolve().parents[1]
MEMLEASE = [sys.executable, "-m", "memlease_server"]
PAGE = os.sysconf("SC_PAGE_SIZE")

# An array of this dtype has a layout that is too long for a table. That is how a benchmark gives
# the daemon many ordinary buffers, which would otherwise take more than 1 MiB each.
FIELD = "f" * 4096
LONG_DTYPE = [(FIELD, "i8")]

_UNROLLED = 10
_TIMEOUT = 60

K = TypeVar("K")


def require_no_table(client: Any) -> None:
    if client._connector.session().table:
        raise AssertionError("the values are in a table, and not in ordinary buffers")


def interleave(variants: Mapping[K, Callable[[], float]], rounds: int) -> dict[K, float]:
    """The median of what each variant returns, after one round that warms up.

    Each round runs every variant once, in order, so that a machine's slow periods affect all alike.
    """
    samples = [{key: run() for key, run in variants.items()} for _ in range(1 + rounds)]
    return {key: Median.of(sample[key] for sample in samples[1:]) for key in variants}


def seconds(function: Callable[..., object], *arguments: object) -> float:
    """For one call. Dropping its result is not counted."""
    start = time.perf_counter()
    _result = function(*arguments)
    return time.perf_counter() - start


def repeated(statement: str, count: int, **names: object) -> Callable[[], float]:
    """A variant that gives the seconds for one statement, unrolled to hide the loop's own cost."""
    timer = timeit.Timer("\n".join([statement] * _UNROLLED), globals=names)
    loops = max(count // _UNROLLED, 1)
    return lambda: timer.timeit(loops) / (loops * _UNROLLED)


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """Short enough for a socket's path, and on a disk, unlike /tmp on many machines."""
    with tempfile.TemporaryDirectory(prefix="ml-bench-", dir="/var/tmp") as name:
        yield Path(name)


@contextlib.contextmanager
def server(
    command: list[str], socket: Path, env: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs the command for the length of the block, which begins once `socket` is there."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=os.environ | (env or {}), stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _TIMEOUT
            while not socket.exists():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"`{' '.join(command)}` did not start:\n{log.read()}")
                time.sleep(0.005)
            yield process
        finally:
            process.terminate()
            try:
                process.wait(_TIMEOUT)
            finally:
                process.kill()


@contextlib.contextmanager
def forked(count: int, function: Callable[..., None], *given: object) -> Iterator[list[Connection]]:
    """Runs `function(index, connection, *given)` in each child, and gives the other ends."""
    context, children, ends = multiprocessing.get_context("fork"), [], []
    try:
        for index in range(count):
            ours, theirs = context.Pipe()
            with theirs:
                children.append(context.Process(target=function, args=(index, theirs, *given)))
                children[-1].start()
            ends.append(ours)
        yield ends
        for child in children:
            child.join(_TIMEOUT)
    finally:
        for child in children:
            child.kill()


def bare() -> ctypes.PyDLL:
    """bare.cpp, compiled. Its functions keep the GIL."""
    with scratch() as folder:
        source, library = Path(__file__).with_name("bare.cpp"), folder / "bare.so"
        flags = ["-std=c++17", "-O2", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        return ctypes.PyDLL(str(library))


class Daemon:
    def __init__(
        self, folder: Path, env: Mapping[str, str] | None, flags: Mapping[str, object]
    ) -> None:
        self.address, self.swap_dir = folder / "run", folder / "swap"
        flags = {"runtime_dir": self.address, "swap_dir": self.swap_dir, "gpu_capacity": 0, **flags}
        self._command = [*MEMLEASE, "serve"]
        self._command += [f"--{key.replace('_', '-')}={value}" for key, value in flags.items()]
        self._env, self._running = env, contextlib.ExitStack()

    def start(self) -> None:
        serving = server(self._command, self.address / "local.sock", self._env)
        self.supervisor = self._running.enter_context(serving)

    def stop(self) -> None:
        """By SIGTERM."""
        self._running.close()

    def discard(self) -> None:
        """Ends it without saving its buffers, which could take long."""
        if self.supervisor.poll() is None:
            # No SIGSTOP first: gVisor hangs up on the whole group of a stopped process that dies.
            for pid in self.supervisor.pid, *self.children():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self.stop()

    def children(self) -> list[int]:
        """The supervisor's: the daemon, or none between two."""
        import psutil  # The peers' environments lack it.

        return [child.pid for child in psutil.Process(self.supervisor.pid).children()]

    @property
    def pid(self) -> int:
        return self.children()[0]


@contextlib.contextmanager
def daemon(env: Mapping[str, str] | None = None, **flags: object) -> Iterator[Daemon]:
    """A private `memlease serve`. It is for the host only, unless given a `gpu_capacity`."""
    with scratch() as folder:
        started = Daemon(folder, env, flags)
        started.start()
        try:
            yield started
        finally:
            started.discard()


@contextlib.contextmanager
def stand_in_gpu(capacity: int) -> Iterator[dict[str, str]]:
    """The variables that put a process on the tests' stand-in driver, with one sparse GPU."""
    sys.path.append(str(ROOT / "tests"))
    from standin import StandIn

    with scratch() as folder:
        machine = StandIn(folder, [capacity], sparse=True)
        yield machine.env()
        if complaints := machine.complaints():
            raise RuntimeError(f"the stand-in driver complains: {complaints}")
