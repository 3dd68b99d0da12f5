"""What a process's launcher says about its job."""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from memlease_common import network
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.signals import suppress

_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers salloc's shell and an adopted login from here up.
_MAX_ANCESTORS = 64
_LIGHTNING = "lightning", "lightning_fabric", "pytorch_lightning"
_AFTER_LIGHTNING = "call Group.from_env() in a Trainer's hook, or after Fabric.launch()"


class Job(NamedTuple):
    title: str  # The same for all of its ranks, and for no other job's.
    size: int
    rank: int
    spread: bool  # Over several nodes.
    store: tuple[str, int] | None = None  # The host and port of a TCPStore that all ranks share.

    def find_coordinator(self) -> str | None:
        if given := _text("MEMLEASE_COORDINATOR"):
            return given
        if not self.spread:
            return None
        if self.store:
            return network.STORE + network.target(*self.store)
        if not (_text("MASTER_ADDR") and _text("MASTER_PORT")):
            raise InvalidArgumentError(
                "this job has several nodes, and so needs a coordinator: set MEMLEASE_COORDINATOR "
                "to HOST:PORT or etcd://HOST:PORT, or set MASTER_ADDR and MASTER_PORT"
            )
        scheme = network.STORE if _text("TORCHELASTIC_USE_AGENT_STORE") == "True" else network.UDP
        return scheme + network.target(_text("MASTER_ADDR"), _number("MASTER_PORT"))


def find_job() -> Job:
    """The innermost launcher counts: Slurm often starts mpirun, and either starts torchrun."""
    job = _torchrun() or _open_mpi() or _pmi() or _slurm()
    # A program may start more ranks itself, as Lightning does. Each inherits its launcher's word.
    inner = _process_group() or _lightning(job)
    if inner and (not job or inner.size > job.size):
        job = inner._replace(spread=inner.spread or bool(job and job.spread))
    elif inner and job and inner.size == job.size:
        job = job._replace(rank=inner.rank if _text("RANK") else job.rank, store=inner.store)
    if not job:
        raise InvalidArgumentError(_why_no_job())
    if job.size == 1 and not _text("TORCHELASTIC_RUN_ID"):
        _check_alone(started=inner is not None)
    return job


def _torchrun() -> Job | None:
    if not (_text("RANK") and _text("WORLD_SIZE")):
        return None
    size = _number("WORLD_SIZE")
    spread = _is_spread(size, "LOCAL_WORLD_SIZE", _text("MASTER_ADDR"))
    marks = ["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"]
    # Each node's agent counts only its own restarts. Across nodes, the old workers' deaths
    # have broken their group before the new ones can meet.
    marks += [] if spread else ["TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID", "SLURM_STEP_ID"]
    return Job(_title("torchrun", *map(_text, marks)), size, _number("RANK"), spread)


def _open_mpi() -> Job | None:
    if not _text("OMPI_COMM_WORLD_RANK"):
        return None
    size = _number("OMPI_COMM_WORLD_SIZE")
    spread = _number("OMPI_COMM_WORLD_LOCAL_SIZE", size) < size
    # Before version 5, a job's number has only 16 random bits. The key has 128.
    marks = "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"
    return Job(_title("mpi", *map(_text, marks)), size, _number("OMPI_COMM_WORLD_RANK"), spread)


def _pmi() -> Job | None:
    """MPICH's and Intel's mpiexec are Hydra. Under Slurm its one task on a node starts the rest."""
    hydra = bool(_text("MPI_LOCALNRANKS"))
    if not (hydra or _text("PMI_RANK")):
        return None
    if not _text("PMI_SIZE"):
        raise InvalidArgumentError(
            "mpiexec has not set PMI_SIZE: run it without -pmi-port, or set RANK and WORLD_SIZE"
        )
    size, rank = _number("PMI_SIZE"), _number("PMI_RANK")
    if not hydra and (step := _slurm()) and step.size == size:  # It is `srun --mpi=pmi2`.
        return step
    # MPICH puts no id in the environment. Its proxies all name the port of the job's mpiexec.
    mark = _text("I_MPI_HYDRA_UUID") or _ancestor(r"hydra_pmi_proxy .*--control-port (\S+)")
    marks = [mark] if mark else map(_text, ["PMI_JOBID", "SLURM_JOB_ID", "MASTER_PORT"])
    spread = _is_spread(size, "MPI_LOCALNRANKS", _text("MASTER_ADDR"))
    return Job(_title("mpi", *marks), size, rank, spread)


def _slurm() -> Job | None:
    """A task of srun's. A batch script and salloc's shell have SLURM_PROCID too."""
    if not _text("SLURM_PROCID") or _number("SLURM_STEP_ID", _SPECIAL_STEPS) >= _SPECIAL_STEPS:
        return None
    # A script that was submitted from a task inherits all of that task's variables.
    if _ancestor(r"^slurmstepd: \[\d+\.(\w+)") == "batch":
        return None
    size = _number("SLURM_STEP_NUM_TASKS" if _text("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS")
    marks = "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME"
    title = _title("slurm", *map(_text, marks))
    return Job(title, size, _number("SLURM_PROCID"), _slurm_nodes() > 1)


def _process_group() -> Job | None:
    """PyTorch's default one, if the program has made it."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    size, rank = dist.get_world_size(), dist.get_rank()
    if not isinstance(store, dist.TCPStore):
        spread = _is_spread(size, "LOCAL_WORLD_SIZE", _text("MASTER_ADDR"))
        return Job(_title("torch", "", getattr(store, "path", "")), size, rank, spread)
    spread = _is_spread(size, "LOCAL_WORLD_SIZE", store.host)
    title = _title("torch", store.host, str(store.port))
    return Job(title, size, rank, spread, (store.host, store.port))


def _lightning(outer: Job | None) -> Job | None:
    """It sets no RANK, and does not say how many ranks a node has."""
    if _text("RANK") or not (_text("LOCAL_RANK") and _text("WORLD_SIZE")):
        return None
    size, node = _number("WORLD_SIZE"), _number("NODE_RANK", 0)
    if outer and outer.size >= size:
        return None
    nodes = outer.size if outer else 1
    if node >= nodes and not _text("LOCAL_WORLD_SIZE"):
        raise InvalidArgumentError(
            f"NODE_RANK and LOCAL_RANK do not give this process's rank: {_AFTER_LIGHTNING}, "
            "or set LOCAL_WORLD_SIZE to the number of ranks on each node"
        )
    rank = node * _number("LOCAL_WORLD_SIZE", size // max(nodes, 1)) + _number("LOCAL_RANK")
    host, port = _text("MASTER_ADDR"), _text("MASTER_PORT")
    return Job(_title("torch", host, port), size, rank, _is_spread(size, "LOCAL_WORLD_SIZE", host))


def _check_alone(*, started: bool) -> None:
    """A group of one lets its rank through every barrier, so no sign may point to other ranks."""
    alone = "or, if this process does work alone, build Group(name, 1, 0)"
    most = {"WORLD_SIZE": 1, "PMI_SIZE": 1, "OMPI_COMM_WORLD_SIZE": 1, "LOCAL_RANK": 0}
    for variable, limit in most.items():
        if _text(variable).isdecimal() and _number(variable) > limit:
            raise InvalidArgumentError(
                f"the launcher says that this process is alone, but {variable} is "
                f"{_text(variable)}: set RANK and WORLD_SIZE in each rank, {alone}"
            )
    # Lightning leaves the launch to Slurm, except in a job that is named like a shell.
    by_slurm = _text("SLURM_NTASKS") and _text("SLURM_JOB_NAME") not in ("bash", "interactive")
    if sys.modules.keys() & _LIGHTNING and not (started or by_slurm or _text("LOCAL_RANK")):
        raise InvalidArgumentError(
            f"Lightning may yet start more ranks: {_AFTER_LIGHTNING}, {alone}"
        )


def _why_no_job() -> str:
    if sys.modules.keys() & _LIGHTNING:
        return f"Lightning has not started several ranks: {_AFTER_LIGHTNING}"
    if _text("SLURM_JOB_ID"):
        return (
            "this process is in a Slurm job's script or shell, and is not one of its tasks: "
            "start it with srun, torchrun or mpirun"
        )
    return (
        "no launcher has started this process: run it with torchrun, mpirun or srun, "
        "or set RANK and WORLD_SIZE"
    )


def _is_spread(size: int, local_size_variable: str, master: str) -> bool:
    if _text(local_size_variable):
        return _number(local_size_variable) < size
    return bool(master and not network.is_loopback(master)) or _slurm_nodes() > 1


def _slurm_nodes() -> int:
    return _number("SLURM_STEP_NUM_NODES", _number("SLURM_NNODES", 1))


def _ancestor(pattern: str) -> str:
    """The pattern's group, in the command line of the nearest ancestor that matches."""
    process = Path(f"/proc/{os.getppid()}")
    with suppress(OSError):  # The walk ends at pid 0, or at a process that is hidden or gone.
        for _ in range(_MAX_ANCESTORS):
            command = os.fsdecode((process / "cmdline").read_bytes()).replace("\0", " ")
            if found := re.search(pattern, command):
                return found[1]
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            process = process.with_name(parent.decode())
    return ""


def _title(launcher: str, *marks: str) -> str:
    import hashlib

    digest = hashlib.sha256(ascii(list(marks)).encode()).hexdigest()[:12]
    shown = "".join(c for c in marks[0] if c.isascii() and (c.isalnum() or c in "-_."))
    return "-".join(filter(None, [launcher, shown[:36], digest]))


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _number(variable: str, default: int | None = None) -> int:
    text = _text(variable)
    if text.isascii() and text.isdigit() and len(text) <= 10:
        return int(text)
    if not text and default is not None:
        return default
    raise InvalidArgumentError(f"{variable} should be a whole number, not {quote(text)}")
