"""Finding a daemon, and starting servers as processes."""

import fcntl
import os
import re
import stat
import struct
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from memlease_common.errors import InvalidArgumentError, PermissionDeniedError, quote
from memlease_common.quota import Quota, parse_quota, tightest
from memlease_common.signals import raise_if_from_handler
from memlease_common.tasks import spawn
from memlease_common.units import parse_seconds, read_variable
from memlease_common.wire import LOCAL_SOCKET

if TYPE_CHECKING:
    import subprocess

Address = str | os.PathLike[str]

SYSTEM_RUNTIME_DIR = Path("/run/memlease")
PRIVATE_IDLE_SECONDS = 60
WHOLE_FILE_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0)  # A `struct flock`.
_DETACH = sys.executable, "-ISc", "import os, sys; os.fork() or os.execv(sys.argv[1], sys.argv[1:])"
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{(\w+)\}|[{(])", re.ASCII)
_DEFAULT_TIMEOUT = 10.0
_LEAST_TIMEOUT = 0.5  # A busy daemon sends a heartbeat five times a second.


def daemon_timeout() -> float:
    """Return for how many seconds a daemon may be unreachable before a call raises."""
    text = os.environ.get("MEMLEASE_TIMEOUT", "").strip()
    try:
        return max(parse_seconds(float(text or _DEFAULT_TIMEOUT)), _LEAST_TIMEOUT)
    except ValueError:
        raise_if_from_handler()
        raise InvalidArgumentError(
            f"MEMLEASE_TIMEOUT cannot be {quote(text)}: give a number of seconds"
        ) from None


def expand_path(text: str, env: Mapping[str, str] = os.environ) -> Path:
    """Expand $NAME, ${NAME} and ~. Expanding the result again, as a child may, changes nothing."""

    def value_of(match: re.Match[str]) -> str:
        if not (name := match[1] or match[2]):
            raise InvalidArgumentError(
                f"the path {quote(text)} needs a shell: use only $NAME, ${{NAME}} and ~ in it"
            )
        value = env.get(name, "")
        if not value or _VARIABLE.search(value):
            fault = f"is {quote(value)} and so has a variable itself" if value else "is not set"
            raise InvalidArgumentError(
                f"the path {quote(text)} uses {match[0]}, which {fault}: "
                "export it, or write the path out"
            )
        return value

    path = os.path.expanduser(_VARIABLE.sub(value_of, text))
    if path.startswith("~"):
        raise InvalidArgumentError(f"the path {quote(text)} names no known home: write it out")
    return Path(path)


def given_address(address: Address | None = None) -> Path | None:
    text = os.environ.get("MEMLEASE_ADDRESS", "").strip() if address is None else os.fspath(address)
    return Path(os.path.abspath(expand_path(text))) if text else None


def given_tenant(tenant: str | None) -> str:
    return os.environ.get("MEMLEASE_TENANT", "").strip() if tenant is None else tenant


def given_quota(quota: int | str | None) -> Quota:
    """Return a client's quota, which can only tighten the quota that `memlease run` has set."""
    inherited = read_variable(os.environ, "MEMLEASE_QUOTA", parse_quota) or {}
    return tightest(inherited, {} if quota is None else parse_quota(quota))


def with_environment(
    tenant: str | None, priority: int, quota: int | str | None
) -> tuple[str, int, Quota]:
    """Combine a client's options with the options that `memlease run` has set."""
    return (
        given_tenant(tenant),
        priority or read_variable(os.environ, "MEMLEASE_PRIORITY", int) or 0,
        given_quota(quota),
    )


def user_runtime_dir() -> Path:
    if chosen := given_address(os.environ.get("MEMLEASE_RUNTIME_DIR", "").strip()):
        return chosen
    if job := job_runtime_dir():
        return job
    # The login directory is removed at logout, so it is used only if a daemon is there already.
    if (login := login_runtime_dir()) and is_locked(login):
        return login
    return Path(f"/tmp/memlease-{os.geteuid()}")


def job_runtime_dir() -> Path | None:
    """Return the runtime directory of this Slurm or PBS job, if there is one.

    A batch job gets its own daemon, because it has its own GPUs and its processes end with it.
    """
    for kind, variable in ("slurm", "SLURM_JOB_ID"), ("pbs", "PBS_JOBID"):
        if job := os.environ.get(variable, "").replace("/", "_")[:48]:
            return Path(f"/tmp/memlease-{os.geteuid()}-{kind}-{job}")
    return None


def login_runtime_dir() -> Path | None:
    # After `su`, this variable can name another user's directory, or a missing one.
    base = Path(os.environ.get("XDG_RUNTIME_DIR", ""))
    is_own = base.is_absolute() and os.access(base, os.W_OK) and base.stat().st_uid == os.geteuid()
    return base / "memlease" if is_own else None


def require_own_directory(path: Path) -> None:
    """Raise if another user owns the directory, or a link in its place, as can happen in /tmp."""
    for status in path.lstat(), path.stat():
        if status.st_uid not in (0, os.geteuid()):
            what = "link" if stat.S_ISLNK(status.st_mode) else "directory"
            raise PermissionDeniedError(
                f"the {what} {quote(str(path))} belongs to uid {status.st_uid}: "
                "run as that user, or choose another"
            )


def is_locked(directory: Path) -> bool:
    """Return whether a daemon has locked this runtime directory, without taking the lock."""
    try:
        fd = os.open(directory / "lock", os.O_RDONLY)
    except OSError:
        raise_if_from_handler()
        return False
    try:
        answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, WHOLE_FILE_LOCK)
        return bool(struct.unpack_from("h", answer)[0] != fcntl.F_UNLCK)
    except OSError:  # An older gVisor has only flock.
        raise_if_from_handler()
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False
    finally:
        os.close(fd)


def find_daemon() -> Path | None:
    """Return the runtime directory of the system's daemon, or else of the user's, or None."""
    # Users cannot open the system daemon's lock file, or they could keep it from starting.
    if os.access(SYSTEM_RUNTIME_DIR / LOCAL_SOCKET, os.W_OK, effective_ids=True):
        return SYSTEM_RUNTIME_DIR
    if is_locked(directory := user_runtime_dir()):
        require_own_directory(directory)
        return directory
    return None


def start_private_daemon(directory: Path) -> BinaryIO:
    """Start a private daemon, and return a pipe that becomes readable when it has exited.

    If several processes do this at once, all daemons but one find the lock taken and exit.
    """
    directory.mkdir(0o700, parents=True, exist_ok=True)
    require_own_directory(directory)
    idle = [] if "MEMLEASE_IDLE_EXIT" in os.environ else ["--idle-exit", str(PRIVATE_IDLE_SECONDS)]
    # If this process is a service, the daemon must not speak to systemd in its name.
    env = {key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"}
    reader, writer = os.pipe()
    with open(directory / "log", "ab") as log, open(writer, "wb"):
        command = ["serve", "--runtime-dir", str(directory), *idle]
        streams = {"stdout": log, "stderr": log, "pass_fds": [writer]}
        start_server("memlease_server", command, detach=True, env=env, **streams).wait()
    return open(reader, "rb")


def start_server(
    module: str, arguments: list[str], *, detach: bool = False, **streams: Any
) -> "subprocess.Popen[bytes]":
    """Run a module in a new session, so that Ctrl-C in this process does not end it.

    With `detach` the server is not this process's child, since a program may wait for all its
    children.
    """
    import subprocess

    process = subprocess.Popen(
        [*(_DETACH if detach else ()), sys.executable, "-P", "-m", module, *arguments],
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        **streams,
    )
    spawn(process.wait)
    return process
