"""The directories of daemons that run inside batch jobs.

The end of a job kills its daemon without time to clean up, so a later daemon removes its files.
"""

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
    """Return the swap directory that goes with a job's runtime directory."""
    return Path("/var/tmp", runtime_dir.name)


def remove_ended_jobs() -> None:
    """Remove the directories of this user's jobs that Slurm no longer lists."""
    prefix = f"memlease-{os.geteuid()}-slurm-"
    names = {path.name for path in Path("/var/tmp").glob(f"{prefix}*")}
    idle = {name for name in names if not is_locked(Path("/tmp", name))}
    if not idle:
        return
    # SQUEUE_* variables would filter the list of jobs.
    env = {key: value for key, value in os.environ.items() if not key.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", "--all", "--states=all", "--format=%A"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listed = subprocess.check_output(
            [*command, f"--user={os.geteuid()}"], env=env, text=True, timeout=_SQUEUE_SECONDS
        ).split()
        # If the current job is not listed, the list is from another cluster and proves nothing.
        if os.environ.get("SLURM_JOB_ID") in listed:
            for name in idle - {prefix + job for job in listed}:
                log.info("removing the files of job %s, which has ended", name.removeprefix(prefix))
                for directory in swap_dir(Path(name)), Path("/tmp", name):
                    if directory.exists() and directory.lstat().st_uid == os.geteuid():
                        shutil.rmtree(directory, ignore_errors=True)
