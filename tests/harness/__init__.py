"""Real daemons and real worker processes, for tests to drive.

Workers import `harness.inside`, and with it this file, so nothing heavy may be imported here.
"""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

MiB = 1 << 20
TIMEOUT = 30  # Seconds. No test measures speed, so this only has to end a hang.


def wait_until(condition, what=""):
    """Gives the condition's first true value."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain: {what or condition}"
        time.sleep(0.005)
    return value


def start_stoppable(command, **options):
    """Starts a process that a test may send SIGSTOP, in a process group of its own.

    gVisor can mistake a group for an orphaned one. If one member is stopped and any member exits,
    it then sends SIGHUP to them all, which would end pytest.
    """
    return subprocess.Popen(command, process_group=0, **options)


@contextlib.contextmanager
def scratch_directory():
    """Short enough for a socket's path, and on a disk, unlike /tmp on many machines."""
    with tempfile.TemporaryDirectory(prefix="ml-", dir="/var/tmp") as name:
        yield Path(name)
