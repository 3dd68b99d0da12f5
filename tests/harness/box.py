"""A machine for one test. Its daemon and workers are reused unless the test needs new ones."""

import contextlib
import os
import signal
import subprocess
import sys

import memlease as ml
from harness import MiB, inside, scratch_directory, wait_until
from harness.daemon import Daemon, cli
from harness.worker import Worker, WorkerDied
from memlease.v1.memory_pb2 import DeleteBufferRequest
from memlease_common.wire import list_all

CAPACITY = 128 * MiB  # Of each device, by default.
_DEFAULTS = {"cpu_capacity": CAPACITY, "gpu_capacity": CAPACITY, "pinned_capacity": 4 * CAPACITY}


class RealGpus:
    """As much of `StandIn` as a real driver can offer."""

    def env(self):
        return {}

    def complaints(self):
        return []

    def used_bytes(self, index):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.check_output(query).split()[index]) * MiB


class Pool:
    """What outlasts a test."""

    def __init__(self, gpus):
        self.gpus = gpus
        self._stack = contextlib.ExitStack()
        # A worker that forgets to connect must fail, and not start the user's private daemon.
        nowhere = self._stack.enter_context(scratch_directory())
        self.env = os.environ | gpus.env() | {"MEMLEASE_ADDRESS": str(nowhere)}
        self.idle_workers = []
        self.complaints_seen = 0
        self._daemon = None

    def daemon(self):
        if self._daemon is None or self._daemon.process.poll() is not None:
            folder = self._stack.enter_context(scratch_directory())
            self._daemon = Daemon(folder, self.env, **_DEFAULTS)
            self._stack.callback(self._daemon.stop)
        return self._daemon

    def close(self):
        for worker in self.idle_workers:
            worker.kill()
        self._stack.close()


class Box:
    def __init__(self, pool, folder, device, transport):
        self.gpus, self.folder, self.device, self.transport = pool.gpus, folder, device, transport
        self._pool = pool
        self._daemon = None
        self._own_daemons, self._clients, self._borrowed, self._own_workers = [], [], [], []
        self._clean = False

    @property
    def daemon(self):
        self._daemon = self._daemon or self._pool.daemon()
        return self._daemon

    def env(self, **extra):
        return self._pool.env | {"MEMLEASE_ADDRESS": str(self.daemon.address), **extra}

    def serve(self, env=(), prefix=(), **flags):
        """Starts a daemon for this test alone, which from now on is `daemon`."""
        folder = self.folder / str(len(self._own_daemons))
        folder.mkdir()
        flags = {key: value for key, value in (_DEFAULTS | flags).items() if value is not None}
        self._daemon = Daemon(folder, self._pool.env | dict(env), prefix, **flags)
        self._own_daemons.append(self._daemon)
        return self._daemon

    def worker(self, *, fresh=False, env=(), prefix=(), **options):
        """A connected worker. One that is not `fresh` may have served an earlier test."""
        if fresh or env or prefix:
            worker = self.bare_worker(env, prefix)
        else:
            idle = self._pool.idle_workers
            worker = idle.pop() if idle else Worker(self._pool.env)
            self._borrowed.append(worker)
        address, options = self.daemon.address, {"transport": self.transport, **options}
        worker(lambda: ml.connect(address, **options) and None)
        return worker

    def bare_worker(self, env=(), prefix=(), python=sys.executable):
        """A new process that has not connected."""
        self._own_workers.append(Worker(self._pool.env | dict(env), prefix, python))
        return self._own_workers[-1]

    def client(self, **options):
        """A client in the test's own process, which is for the host only."""
        self._clients.append(ml.Client(self.daemon.address, transport=self.transport, **options))
        return self._clients[-1]

    def cli(self, *arguments, **variables):
        return cli(*arguments, env=self.env(**variables))

    def used(self, device=None):
        return self.daemon.used(device or self.device)

    def wait_for_used(self, size, device=None):
        wait_until(lambda: self.used(device) == size, f"{size} bytes to be in use")

    def check_nothing_is_left(self):
        self._end_workers()
        daemon = self._daemon
        if daemon and daemon.process.poll() is None:
            wait_until(lambda: not daemon.stats()["leases"], "the leases to end")
            for buffer in [b for b in list_all(daemon.call, all=True) if b.uid == os.geteuid()]:
                with contextlib.suppress(ml.NotFoundError):
                    daemon.call("DeleteBuffer", DeleteBufferRequest(id=buffer.id))
            wait_until(self._is_empty, "all memory to come back")
            assert "Traceback" not in daemon.log, daemon.log
        complaints = self.gpus.complaints()
        new, self._pool.complaints_seen = complaints[self._pool.complaints_seen :], len(complaints)
        assert not new
        self._clean = True

    def close(self):
        self._end_workers()
        if not self._clean and self._daemon:
            self._daemon.stop(signal.SIGKILL)  # The next test should not inherit the mess.
        for daemon in self._own_daemons:
            daemon.stop(signal.SIGKILL)

    def _is_empty(self):
        stats = self.daemon.stats()
        if any(each["usedBytes"] for each in stats["devices"] + stats["tiers"]):
            inside.drop()  # A failed assertion's traceback, say, may hold a view in a cycle.
            return False
        return True

    def _end_workers(self):
        while self._clients:
            self._clients.pop().close()
        while self._own_workers:
            self._own_workers.pop().kill()
        while self._borrowed:
            worker = self._borrowed.pop()
            with contextlib.suppress(WorkerDied, OSError):
                if worker.process.poll() is None and not worker.busy:
                    worker.resume()
                    worker(inside.start_afresh)
                    self._pool.idle_workers.append(worker)
                    continue
            worker.kill()
