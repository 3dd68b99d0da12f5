"""A machine with empty /tmp, /var/tmp and home, on which a daemon can use its default places."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

from harness import TIMEOUT, wait_until


class Machine:
    """It is a mount namespace, so it needs root."""

    def __init__(self, box):
        self._box, self._workers = box, []
        self.home, self.login, self.tmp, self.var_tmp = folders = [
            box.folder / name for name in ("home", "login", "tmp", "var-tmp")
        ]
        for folder in folders:
            folder.mkdir()
        mounts = ["mount -t tmpfs none /run"]
        # What the tests use from those places stays visible.
        for place, folder in ("/tmp", self.tmp), ("/var/tmp", self.var_tmp):
            for kept in _tops(place, [box.folder, __file__, sys.prefix, *box.gpus.env().values()]):
                (folder / kept.name).mkdir()
                mounts.append(f"mount --bind {kept} {folder / kept.name}")
            mounts.append(f"mount --rbind {folder} {place}")
        script = " && ".join([*mounts, 'exec "$@"'])
        self._pid = box.bare_worker(prefix=["unshare", "--mount", "sh", "-c", script, "-"])(
            os.getpid
        )
        self._enter = ["nsenter", f"--mount=/proc/{self._pid}/ns/mnt"]
        self._env = {
            "HOME": str(self.home),
            "XDG_RUNTIME_DIR": str(self.login),
            "XDG_STATE_HOME": "",
            "MEMLEASE_ADDRESS": "",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }

    def worker(self, python=sys.executable, **variables):
        prefix = [*self._enter, "env", *(f"{key}={value}" for key, value in variables.items())]
        self._workers.append(self._box.bare_worker(self._env, prefix, python))
        return self._workers[-1]

    def run(self, command, **variables):
        env = os.environ | self._env | variables
        return subprocess.check_output(
            [*self._enter, "sh", "-c", command], env=env, text=True, timeout=4 * TIMEOUT
        )

    def stop_everything(self):
        while self._workers:
            self._workers.pop().kill()
        for process in self._processes():
            process.terminate()
        wait_until(lambda: not self._processes())

    def _processes(self):
        """Those in the namespace, which only this test has started."""
        return [
            each
            for each in psutil.process_iter()
            if each.pid != self._pid and _namespace(each.pid) == _namespace(self._pid)
        ]


def _namespace(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/mnt")
    except OSError:
        return None


def _tops(place, paths):
    found = (Path(path) for each in paths for path in str(each).split(":"))
    return {Path(place, p.relative_to(place).parts[0]) for p in found if p.is_relative_to(place)}
