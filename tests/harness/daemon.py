"""`memlease serve` as a process."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil

from harness import TIMEOUT, start_stoppable, wait_until
from memlease import DaemonUnavailableError
from memlease._internal.client import _as_dict
from memlease.v1.stats_pb2 import GetStatsRequest
from memlease_common.runtime import is_locked
from memlease_common.transport.local import LocalTransport

MEMLEASE = [sys.executable, "-m", "memlease_server"]


def cli(*arguments, env=None):
    command = [*MEMLEASE, *map(str, arguments)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=4 * TIMEOUT)


class Daemon:
    def __init__(self, folder, env, prefix=(), **flags):
        self._log = folder / "daemon.log"
        flags = {"runtime_dir": folder / "run", "swap_dir": folder / "swap", **flags}
        self.address, self.swap_dir = flags["runtime_dir"], flags["swap_dir"]
        self._command = [*prefix, *MEMLEASE, "serve"]
        for key, value in flags.items():
            flag = "no-" * (value is False) + key.replace("_", "-")
            self._command.append(f"--{flag}" + f"={value}" * (not isinstance(value, bool)))
        self._env = env
        self.start()

    def start(self, stored=None):
        """`stored` are descriptors by name, which it is given as systemd would give them."""
        command, fds = self._command, list((stored or {}).values())
        if stored:
            moves = " ".join(f"{to}<&{fd} {fd}<&-" for to, fd in enumerate(fds, 3))
            names = f"LISTEN_PID=$$ LISTEN_FDS={len(fds)} LISTEN_FDNAMES={':'.join(stored)}"
            command = ["bash", "-c", f'{names} exec "$@" {moves}', "-", *command]
        with self._log.open("ab") as log:
            self.process = start_stoppable(command, env=self._env, stderr=log, pass_fds=fds)
        self.link = LocalTransport(self.address, seconds=TIMEOUT)
        self.pid = self.process.pid
        pid = wait_until(self._serves)["daemonPid"]
        if pid in [child.pid for child in psutil.Process(self.pid).children()]:
            self.pid = pid

    def restart(self, number=signal.SIGKILL):
        """Under a supervisor, it waits for that to start the next."""
        if self.pid == self.process.pid or number == signal.SIGTERM:
            self.stop(number)
            self.start()
            return
        os.kill(old := self.pid, number)
        wait_until(lambda: not psutil.pid_exists(old))
        self.follow()

    def follow(self):
        """Waits for the daemon that the supervisor starts next."""
        self.link = LocalTransport(self.address, seconds=TIMEOUT)
        self.pid = wait_until(self._serves)["daemonPid"]

    @contextlib.contextmanager
    def altered(self, code):
        """A daemon that is started in this block runs the code first."""
        command, at = self._command, self._command.index("-m")
        main = "import runpy; runpy.run_module('memlease_server', run_name='__main__')"
        self._command = [*command[:at], "-c", f"{code}; {main}", *command[at + 2 :]]
        try:
            yield
        finally:
            self._command = command

    def _serves(self):
        assert self.process.poll() is None, self.log
        try:
            return self.stats()
        except DaemonUnavailableError:
            return False

    @property
    def log(self):
        return self._log.read_text()

    def call(self, method, request):
        """With no lease."""
        return self.link.call(method, request, [])

    def stats(self):
        return _as_dict(self.call("GetStats", GetStatsRequest()))

    def pool_stats(self, name):
        """Of a device or a tier."""
        stats, name = self.stats(), "cpu0" if name.startswith("cpu") else name
        return next(each for each in stats["devices"] + stats["tiers"] if each["name"] == name)

    def used(self, name):
        return self.pool_stats(name)["usedBytes"]

    def lease_of(self, pid):
        return next((lease for lease in self.stats()["leases"] if lease["pid"] == pid), None)

    def refusals(self):
        """How often it has told anyone that memory has run out."""
        totals = self.stats()["eventTotals"]
        return sum(each["count"] for each in totals if each["kind"] == "EVENT_KIND_OUT_OF_MEMORY")

    def swap_files(self):
        return list(self.swap_dir.glob("*.swap"))

    def descriptors(self):
        return psutil.Process(self.pid).num_fds()

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)
        wait_until(lambda: psutil.Process(self.pid).status() == psutil.STATUS_STOPPED)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def stop(self, number=signal.SIGTERM):
        """SIGKILL ends the supervisor and the daemon at once, so that neither saves anything."""
        self.link.close()
        children = []
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)
            children = psutil.Process(self.process.pid).children()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(number if number == signal.SIGKILL else signal.SIGCONT)
        self.process.send_signal(number)
        self.process.send_signal(signal.SIGCONT)
        status = self.process.wait(TIMEOUT)
        if children:
            wait_until(lambda: not is_locked(self.address))
        return status
