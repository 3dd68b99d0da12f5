"""A fresh Python process that runs functions on request, and keeps its CUDA state between them."""

import os
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
TIMEOUT = 100

# In such a process: where descriptors come and go. Unread ones stay in flight.
parent_socket = None


class RemoteError(AssertionError):
    """The function raised, or its process died."""


class Process:
    def __init__(self, env=None):
        ours, theirs = socket.socketpair()
        self.socket, their_socket = socket.socketpair()
        with theirs, their_socket:
            fds = (theirs.fileno(), their_socket.fileno())
            code = f"import sys; sys.path.insert(0, {str(TESTS)!r}); "
            code += f"from conformance.process import serve; serve{fds}"
            self._process = subprocess.Popen(
                [sys.executable, "-c", code], env=os.environ | (env or {}), pass_fds=fds
            )
        self._connection = Connection(ours.detach())
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._connection.close()
        self.socket.close()

    def call(self, function, *arguments):
        self.start(function, *arguments)
        return self.result()

    def start(self, function, *arguments):
        self._connection.send((function, arguments))

    def has_result(self):
        return self._connection.poll()

    def result(self):
        if not self._connection.poll(TIMEOUT):
            raise TimeoutError(f"process {self.pid} did not answer")
        try:
            value, failure = self._connection.recv()
        except EOFError:
            raise RemoteError(f"the process died with status {self._process.wait()}") from None
        if failure:
            raise RemoteError(failure)
        return value

    def finish(self):
        """Let the interpreter exit in the ordinary way, and return its status."""
        self._connection.close()
        return self._process.wait(TIMEOUT)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def send_fd(self, fd):
        """Move a descriptor towards the process, which takes it with `receive_fd()`."""
        send_fd(fd, self.socket)

    def receive_fd(self):
        return receive_fd(self.socket)


def send_fd(fd, channel=None):
    socket.send_fds(channel or parent_socket, [b"."], [fd])
    os.close(fd)


def receive_fd(channel=None):
    _, (fd,), _, _ = socket.recv_fds(channel or parent_socket, 1, 1)
    return fd


def serve(connection_fd, socket_fd):
    global parent_socket
    parent_socket = socket.socket(fileno=socket_fd)
    connection = Connection(connection_fd)
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send((function(*arguments), None))
        except BaseException:  # pytest's own failures are not Exceptions
            connection.send((None, traceback.format_exc()))
