"""For use inside a worker, and the loop that makes a process one."""

import gc
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection

import cloudpickle
import numpy as np

from harness import wait_until

_held = {}  # What a test wants a worker to keep between calls.


def hold(key, value):
    """Keeps the value, and gives nothing that would have to be sent back."""
    _held[key] = value


def pattern(size, seed=0):
    words = np.random.PCG64(seed).random_raw(size // 8 + 1)  # Far quicker than `Generator.bytes`.
    return np.frombuffer(words.tobytes(), np.uint8, size)


def on_host(array):
    """A copy that holds nothing in place. It launches no kernel."""
    return array.get() if hasattr(array, "get") else np.array(array)


def fill(array, seed=0):
    values = pattern(array.nbytes, seed).view(array.dtype).reshape(array.shape)
    if hasattr(array, "set"):
        array.set(values)
    else:
        array[...] = values
    return array


def has_pattern(array, seed=0):
    return on_host(array).tobytes() == pattern(array.nbytes, seed).tobytes()


def held(key):
    return _held[key]


def drop(*keys):
    for key in keys or list(_held):
        del _held[key]
    gc.collect()


def in_child(function):
    """Runs it in a forked child, whose interpreter then exits in the ordinary way.

    Gives the child's status, which is 0 if the function returned something true.
    """
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    signal.alarm(60)
    succeeded = False
    try:
        succeeded = function()
    except BaseException:
        traceback.print_exc()
    raise _ChildExit(0 if succeeded else 1)


def fork_until(path):
    """Forks a child that does nothing until the path exists, and gives its pid."""
    if (child := os.fork()) == 0:
        try:
            wait_until(path.exists)
        finally:
            os._exit(0)
    return child


class _ChildExit(SystemExit):
    pass


def start_afresh():
    from memlease._internal import default

    drop()
    if client := default.connected():
        client.close()
    gc.collect()
    gc.freeze()  # The next collection need not look at CuPy and PyTorch again.


def serve(fd):
    connection = Connection(fd)
    while True:
        try:
            function, arguments = cloudpickle.loads(connection.recv_bytes())
        except EOFError:
            return
        try:
            answer = cloudpickle.dumps((True, function(*arguments)))
        except _ChildExit:
            raise
        except BaseException as error:
            error.add_note("In the worker:\n" + traceback.format_exc())
            answer = cloudpickle.dumps((False, error))
        del function, arguments
        connection.send_bytes(answer)


def main():
    serve(int(sys.argv[1]))
