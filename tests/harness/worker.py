"""A Python process that runs the functions which a test sends it."""

import os
import signal
import socket
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import psutil

from harness import start_stoppable, wait_until

_TESTS = str(Path(__file__).parent.parent)
_TIMEOUT = 250  # It may have an extension to compile, beside other tests.


class WorkerDied(Exception):
    pass


class Worker:
    def __init__(self, env, prefix=(), python=sys.executable):
        ours, theirs = socket.socketpair()
        start = f"import sys; sys.path.append({_TESTS!r}); import harness.inside as i; i.main()"
        with theirs:
            command = [*prefix, python, "-c", start, str(theirs.fileno())]
            self.process = start_stoppable(command, env=env, pass_fds=[theirs.fileno()])
        self.pid = self.process.pid
        self.busy = False
        self._connection = Connection(ours.detach())

    def __call__(self, function, *arguments):
        """Runs a lambda or a nested function there. Its exception is raised here."""
        return self.start(function, *arguments).result()

    def start(self, function, *arguments):
        self.busy = True
        self._connection.send_bytes(cloudpickle.dumps((function, arguments)))
        return self

    @property
    def done(self):
        return self._connection.poll()

    def result(self, seconds=_TIMEOUT):
        assert self._connection.poll(seconds), "the worker hangs"
        try:
            succeeded, value = cloudpickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise WorkerDied(self.process.wait()) from None
        self.busy = False
        if succeeded:
            return value
        raise value

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def exit(self):
        """Lets its interpreter finish in the ordinary way, and gives the status."""
        self._connection.close()
        return self.process.wait(_TIMEOUT)

    def kill(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        self.process.wait(_TIMEOUT)
        self._connection.close()
