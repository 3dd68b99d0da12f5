"""One fake machine, and a test's controls over it."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import time
import uuid
from pathlib import Path

from . import build, layout

POISON = 0xA5
FOREVER = 2**62


class StandIn:
    """A machine with one fake GPU for each capacity. Its state lives in `folder`.

    New memory is full of `POISON`, or of zeros if `sparse`. Either way it costs the host nothing
    until it is touched. Each primary context takes `context_bytes` of its device. The GPUs whose
    indices are in `peers` can address each other. Those in `exclusive` take one process's context.
    """

    def __init__(
        self,
        folder,
        capacities=(256 << 20, 256 << 20),
        sparse=False,
        context_bytes=0,
        peers=(2, 3),
        exclusive=(),
    ):
        if len(capacities) > layout.MAX_DEVICES:
            raise ValueError(f"a machine has at most {layout.MAX_DEVICES} devices")
        self.folder = Path(folder).resolve()
        self.capacities = list(capacities)
        identities = [
            uuid.uuid5(uuid.NAMESPACE_OID, str(index)) for index in range(len(capacities))
        ]
        self.uuids = [f"GPU-{identity}" for identity in identities]

        self._shared = _create_machine(self.folder)
        self._shared.poison = 0 if sparse else POISON
        self._shared.context_bytes = context_bytes
        self._shared.card_count = len(capacities)
        for index, identity in enumerate(identities):
            card = self._shared.cards[index]
            card.uuid[:] = identity.bytes
            card.capacity = capacities[index]
            card.linked, card.exclusive = index in peers, index in exclusive

    def env(self):
        """The variables to add to a process's environment to put it on this machine."""
        return {
            "CUDA_STANDIN_FOLDER": str(self.folder),
            "LD_LIBRARY_PATH": _prepend(build.driver().parent, "LD_LIBRARY_PATH"),
            "PYTHONPATH": _prepend(build.PACKAGE / "site", "PYTHONPATH"),
        }

    def used_bytes(self, index):
        """What all processes hold of one device, by its physical index."""
        with self._accounting_lock():
            files = (self.folder / "memory").glob(f"{index}-*")
            return sum(int(file.name.split("-")[1]) for file in files if _is_held(file))

    def fail(self, function, code=2, *, skip=0, times=1, pid=None):
        """After `skip` more calls of a driver function, make `times` calls return `code`.

        `times=None` fails every call until the returned `Fault` is cancelled. A failed call does
        nothing else, and the error is never sticky.
        """
        if code == 0:
            raise ValueError("0 is success, not an error")
        return Fault(self._add_rule(function, pid, int(code), skip, times))

    @contextlib.contextmanager
    def stall(self, function, *, skip=0, pid=None):
        """Hold calls of a driver function at their start, until the `with` ends."""
        stall = Stall(self._add_rule(function, pid, 0, skip, None))
        try:
            yield stall
        finally:
            stall.cancel()

    def complaints(self):
        """Each misuse so far whose outcome a real driver leaves undefined."""
        return (self.folder / "complaints").read_text().splitlines()

    def _add_rule(self, function, pid, code, skip, times):
        if function not in build.driver_functions():
            raise ValueError(f"the stand-in cannot intercept {function!r}")
        times = FOREVER if times is None else times
        with self._accounting_lock():
            index = self._shared.rule_count
            rule = layout.Rule(function.encode(), pid or 0, code, skip, times, active=1)
            self._shared.rules[index] = rule
            self._shared.rule_count = index + 1  # last, since running processes read it unlocked
        return self._shared.rules[index]

    @contextlib.contextmanager
    def _accounting_lock(self):
        with open(self.folder / "machine", "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)


class Fault:
    def __init__(self, rule):
        self._rule = rule

    @property
    def hits(self):
        """How many calls it has caught."""
        return min(max(self._rule.calls - self._rule.skip, 0), self._rule.times)

    def cancel(self):
        self._rule.active = 0


class Stall(Fault):
    def wait_until_entered(self, timeout=30):
        deadline = time.monotonic() + timeout
        while not self.hits:
            if time.monotonic() > deadline:
                raise TimeoutError(f"nobody called {self._rule.function.decode()}")
            time.sleep(0.001)


def _create_machine(folder):
    (folder / "memory").mkdir(parents=True)
    (folder / "complaints").touch()
    (folder / "machine").write_bytes(bytes(ctypes.sizeof(layout.Machine)))
    # The machine's processes may have different users.
    for name, mode in (("memory", 0o777), ("complaints", 0o666), ("machine", 0o666)):
        (folder / name).chmod(mode)
    with open(folder / "machine", "r+b") as file:
        return layout.Machine.from_buffer(mmap.mmap(file.fileno(), 0))


def _is_held(path):
    """Every holder of a piece of memory has a shared lock on its file."""
    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False


def _prepend(path, variable):
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))
