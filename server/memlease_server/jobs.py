"""The files of batch jobs' daemons. A job's end kills its daemon, so a later one clears up."""

import contextlib
import logging
import os
import shutil
import subprocess
from pathlib import Path

from memlease_common.runtime import is_locked

log = logging.getLogger("memlease")

_SQUEUE_SECONDS = 30


def swap_dir(runtime_dir: Path) -> Path:
    return Path("/var/tmp", runtime_dir.name)


def remove_ended() -> None:
    """Removes the directories of this user's jobs that Slurm no longer knows."""
    prefix = f"memlease-{os.geteuid()}-slurm-"
    names = {path.name for path in Path("/var/tmp").glob(f"{prefix}*")}
    idle = {name for name in names if not is_locked(Path("/tmp", name))}
    if not idle:
        return
    # Those variables would filter the list.
    env = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", "--all", "--states=all", "--format=%A"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.check_output(
            [*command, f"--user={os.geteuid()}"], env=env, text=True, timeout=_SQUEUE_SECONDS
        ).split()
        # A list that lacks this very job is of another cluster.
        if os.environ.get("SLURM_JOB_ID") in listed:
            for name in idle - {prefix + job for job in listed}:
                log.info("removing the files of job %s, which has ended", name.removeprefix(prefix))
                for directory in swap_dir(Path(name)), Path("/tmp", name):
                    if directory.exists() and directory.lstat().st_uid == os.geteuid():
                        shutil.rmtree(directory, ignore_errors=True)
