"""An object in a new process, which may have another interpreter or other variables."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Self

_TIMEOUT = 60


class RemoteError(Exception):
    """The method raised, or its process died."""


class Remote:
    """Runs `factory(*arguments)` there. Methods called here are those of its result.

    A result that is a context manager is entered, and is left when this one is.
    """

    def __init__(
        self,
        factory: Callable[..., object],
        *arguments: object,
        python: str = sys.executable,
        env: Mapping[str, str] | None = None,
    ) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [python, __file__, str(theirs.fileno())],
                env=os.environ | (env or {}),
                stdout=sys.stderr,  # Standard output is for the figures.
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())
        self._call(factory, *arguments)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        try:
            self._process.wait(_TIMEOUT)
        finally:
            self._process.kill()

    def _call(self, what: object, *arguments: object) -> Any:
        try:
            self._connection.send((what, arguments))
            value, failure = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RemoteError(f"its process ended with status {self._process.wait()}") from None
        if failure:
            raise RemoteError(failure)
        return value


def _serve(connection: Connection) -> None:
    try:
        with contextlib.ExitStack() as stack:
            factory, arguments = connection.recv()
            served = factory(*arguments)
            if isinstance(served, contextlib.AbstractContextManager):
                served = stack.enter_context(served)
            value = None
            while True:
                connection.send((value, None))
                try:
                    method, arguments = connection.recv()
                except EOFError:
                    return
                value = getattr(served, method)(*arguments)
    except Exception:
        connection.send((None, traceback.format_exc()))


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        _serve(Connection(int(sys.argv[1])))
