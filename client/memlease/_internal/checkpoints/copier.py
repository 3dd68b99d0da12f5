"""The process that copies shards from memory to the folder, and a rank's handle on it.

Each rank starts one, in a session of its own, so that it outlives the job. A request only says
which name to look at. The process then copies whatever the node has and the folder lacks, and does
so once more when its rank has ended. A lost request or a killed copier therefore loses no save.
"""

import atexit
import contextlib
import functools
import os
import socket
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from memlease._internal.checkpoints import shards
from memlease._internal.checkpoints.storage import Found, Save, Storage, from_identity, whole_saves
from memlease_common import runtime
from memlease_common.errors import NotFoundError, quote

_TIMEOUT = 1800  # Seconds to wait for the folder. It is the default of a Gloo process group too.
_NOT_INHERITED = "MEMLEASE_HOOKS", "MEMLEASE_QUOTA"


class Request(NamedTuple):
    identity: tuple[Any, ...]  # Of the `Storage`.
    keep: int
    rank: int


class Copier:
    """Hold `lock` to use it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.failures: dict[Request, str | None] = {}  # The latest answer to each request.
        self._connection: Connection | None = None
        self._unanswered: list[Request] = []
        atexit.register(self._wait_at_exit, os.getpid())

    def submit(self, request: Request) -> None:
        """Start to copy, in a new process if the last one has died."""
        while self._unanswered and self._receive(0):
            pass
        self.failures.setdefault(request, None)
        if self._connection:
            try:
                self._connection.send(request)
            except ConnectionError:
                self._forget_process()
        if not self._connection:
            self._connection = _start()
            self._connection.send(request)
        self._unanswered.append(request)

    def wait(self, request: Request) -> str | None:
        """Copy now, and return what went wrong if the folder still lacks something."""
        for _ in range(2):  # The process may have been killed.
            self.submit(request)
            while self._unanswered:
                if not self._receive(_TIMEOUT):
                    return f"it has not answered for {_TIMEOUT} s"
            if self._connection:
                break
        return self.failures[request]

    def _receive(self, seconds: float) -> bool:
        assert self._connection
        try:
            if not self._connection.poll(seconds):
                return False
            failure = self._connection.recv()
            self.failures[self._unanswered.pop(0)] = failure
        except (EOFError, ConnectionError):
            self._forget_process()
        return True

    def _forget_process(self) -> None:
        self.failures |= dict.fromkeys(self._unanswered, "the process that writes it has died")
        self._connection, self._unanswered = None, []

    def _wait_at_exit(self, pid: int) -> None:
        """The end of a container or a batch job would kill the copier too."""
        if pid == os.getpid():
            with self.lock:
                for request in dict.fromkeys(self._unanswered):
                    self.wait(request)


_copiers: dict[int, Copier] = {}  # By pid, since a forked child needs its own.


def of_this_process() -> Copier:
    return _copiers.get(os.getpid()) or _copiers.setdefault(os.getpid(), Copier())


def _start() -> Connection:
    env = {key: value for key, value in os.environ.items() if key not in _NOT_INHERITED}
    env |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    ours, theirs = socket.socketpair()
    with ours, theirs, open(os.devnull, "wb") as nowhere:
        fd = theirs.fileno()
        options: dict[str, Any] = {"env": env, "stdout": nowhere, "pass_fds": [fd]}
        runtime.start_server(__name__, [str(fd)], detach=True, **options)
        ours.setblocking(True)  # The program may have set a default timeout.
        theirs.setblocking(True)
        return Connection(ours.detach())


def _serve(connection: Connection) -> None:
    seen: dict[Request, None] = {}
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = connection.recv()
            seen[request] = None
            failure = _answer(request)
            with contextlib.suppress(ConnectionError):  # A dead rank may have sent more.
                connection.send(failure)
    for request in seen:
        _answer(request)


def _answer(request: Request) -> str | None:
    try:
        _update_folder(from_identity(*request.identity), request.keep, request.rank)
    except Exception as error:
        name, folder, *_ = request.identity
        with contextlib.suppress(OSError):  # After the job's end, only its log can tell.
            what = f"cannot write {quote(name)} to {quote(str(folder))}"
            print(f"memlease: {what}: {error}", file=sys.stderr, flush=True)
        return str(error) or repr(error)
    return None


def _update_folder(storage: Storage, keep: int, own_rank: int) -> None:
    _tidy(storage, keep)
    written = storage.in_folder()
    for save, ranks in sorted(storage.in_memory().items()):
        if missing := _missing(written, save, ranks):
            for rank in sorted(missing, key=lambda each: each != own_rank):
                # This is a lock: one of the node's copiers runs `copy`, and the others wait.
                copy = functools.partial(_copy, storage, save, rank)
                name = f"{storage.buffer_name(save, rank)}/copy"
                storage.client.get_or_create(name, copy, persistent=False, ttl=0.001)
            _tidy(storage, keep)


def _missing(written: Found, save: Save, ranks: set[int]) -> set[int]:
    """Return the shards that the folder lacks, unless it has a newer save that is whole."""
    missing = ranks.difference(written.get(save, ()))
    return missing if missing and [save] > whole_saves([written])[:1] else set()


def _copy(storage: Storage, save: Save, rank: int) -> bytes:
    with contextlib.suppress(NotFoundError):  # The save has failed, and its ranks have deleted it.
        if _missing(storage.in_folder(), save, {rank}):
            shard = storage.client.get(storage.buffer_name(save, rank))
            storage.path(save).mkdir(parents=True, exist_ok=True)
            shards.write_file(storage.file_path(save, rank), shard)
    return b""


def _tidy(storage: Storage, keep: int) -> None:
    """Give the whole saves their metadata, and delete the saves that they supersede."""
    found = storage.in_folder()
    kept = whole_saves([found])[:keep]
    for save in kept:
        if not storage.metadata_path(save).exists():
            paths = [storage.file_path(save, rank) for rank in range(save.size)]
            with contextlib.suppress(FileNotFoundError):  # Another rank has seen a newer save.
                shards.write_metadata(storage.metadata_path(save), paths)
    for save in found:
        if kept and save < kept[0] and save not in kept:
            storage.delete_files(save)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
