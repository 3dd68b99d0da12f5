"""What torchrun, Open MPI and Slurm tell a process about its job."""

import contextlib
import os
import socket
import time
from typing import NamedTuple

from memlease.common import network
from memlease.common.errors import InvalidArgumentError, quote
from memlease.groups.barrier import create_mm_server

_REBIND_SECONDS = 2.0
_served: set[tuple[str, int]] = set()


class Job(NamedTuple):
    title: str  # The same for all of its ranks, and for no other job's.
    size: int
    rank: int
    spread: bool  # Over several nodes.

    def find_coordinator(self) -> str | None:
        if given := _text("MEMLEASE_COORDINATOR"):
            return given
        if not self.spread:
            return None
        if not (_text("MASTER_ADDR") and _text("MASTER_PORT")):
            raise InvalidArgumentError(
                "this job has several nodes, and so needs a coordinator: set MEMLEASE_COORDINATOR "
                "to HOST:PORT or etcd://HOST:PORT, or set MASTER_ADDR and MASTER_PORT"
            )
        host, port = _text("MASTER_ADDR"), _number("MASTER_PORT") + 1
        target = network.target(host, port)
        if self.rank == 0:
            _serve(*network.endpoints(target)[0])
        return target


def find_job() -> Job:
    """The innermost launcher counts: Slurm often starts mpirun, and either starts torchrun."""
    if _text("RANK") and _text("WORLD_SIZE"):
        size = _number("WORLD_SIZE")
        spread = _number("LOCAL_WORLD_SIZE", size) < size or _seems_spread()
        marks = ["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"]
        # Each node's agent counts only its own restarts. Across nodes, the old workers' deaths
        # have broken their group before the new ones can meet.
        marks += [] if spread else ["TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID", "SLURM_STEP_ID"]
        return Job(_title("torchrun", marks), size, _number("RANK"), spread)
    if _text("OMPI_COMM_WORLD_RANK"):
        size = _number("OMPI_COMM_WORLD_SIZE")
        spread = _number("OMPI_COMM_WORLD_LOCAL_SIZE", size) < size
        # Before version 5, a job's number has only 16 random bits. The key has 128.
        marks = ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]
        marks += ["OMPI_MCA_orte_precondition_transports"]
        return Job(_title("mpi", marks), size, _number("OMPI_COMM_WORLD_RANK"), spread)
    if _text("SLURM_PROCID"):
        size = _number("SLURM_STEP_NUM_TASKS" if _text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS")
        marks = ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME"]
        return Job(_title("slurm", marks), size, _number("SLURM_PROCID"), _slurm_nodes() > 1)
    raise InvalidArgumentError(
        "no launcher has started this process: run it with torchrun, mpirun or srun, "
        "or set RANK and WORLD_SIZE"
    )


def _slurm_nodes() -> int:
    return _number("SLURM_STEP_NUM_NODES", _number("SLURM_NNODES", 1))


def _seems_spread() -> bool:
    """For launchers and scripts that set RANK and WORLD_SIZE, and not LOCAL_WORLD_SIZE."""
    far = _text("MASTER_ADDR") and not network.is_loopback(_text("MASTER_ADDR"))
    return not _text("LOCAL_WORLD_SIZE") and (bool(far) or _slurm_nodes() > 1)


def _serve(host: str, port: int) -> None:
    """If the port stays taken, the last attempt's server has waiters again, and will do."""
    if (host, port) in _served:
        return
    deadline = time.monotonic() + _REBIND_SECONDS
    while _listens(host, port):
        if time.monotonic() >= deadline:
            return
        time.sleep(0.05)
    create_mm_server(host, port)
    _served.add((host, port))


def _listens(host: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((host, port), _REBIND_SECONDS):
        return True
    return False


def _title(launcher: str, marks: list[str]) -> str:
    import hashlib

    digest = hashlib.sha256(ascii([_text(mark) for mark in marks]).encode()).hexdigest()[:12]
    shown = "".join(c for c in _text(marks[0]) if c.isascii() and (c.isalnum() or c in "-_."))
    return "-".join(filter(None, [launcher, shown[:36], digest]))


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _number(variable: str, default: int | None = None) -> int:
    text = _text(variable)
    if text.isascii() and text.isdigit() and len(text) < 10:
        return int(text)
    if not text and default is not None:
        return default
    raise InvalidArgumentError(f"{variable} should be a whole number, not {quote(text)}")
