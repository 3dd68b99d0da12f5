"""Finding a process's job, rank and world size from the environment that its launcher sets."""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from memlease_common import network
from memlease_common.errors import InvalidArgumentError, quote
from memlease_common.signals import suppress

_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm's step ids for salloc's shell and for logins start here.
_MAX_ANCESTORS = 64
_LIGHTNING = "lightning", "lightning_fabric", "pytorch_lightning"
_AFTER_LIGHTNING = "call Group.from_env() in a Trainer's hook, or after Fabric.launch()"


class Job(NamedTuple):
    name: str  # It is the same in all of the job's ranks, and differs from every other job's.
    size: int
    rank: int
    multi_node: bool
    store: tuple[str, int] | None = None  # The host and port of a TCPStore that all ranks share.

    def find_coordinator(self) -> str | None:
        if given := _env("MEMLEASE_COORDINATOR"):
            return given
        if not self.multi_node:
            return None
        if self.store:
            return network.STORE + network.target(*self.store)
        if not (_env("MASTER_ADDR") and _env("MASTER_PORT")):
            raise InvalidArgumentError(
                "this job has several nodes, and so needs a coordinator: set MEMLEASE_COORDINATOR "
                "to HOST:PORT or etcd://HOST:PORT, or set MASTER_ADDR and MASTER_PORT"
            )
        scheme = network.STORE if _env("TORCHELASTIC_USE_AGENT_STORE") == "True" else network.UDP
        return scheme + network.target(_env("MASTER_ADDR"), _env_int("MASTER_PORT"))


def find_job() -> Job:
    """Return the job of the innermost launcher.

    Launchers nest: Slurm often starts mpirun, and either of them may start torchrun.
    """
    job = _torchrun() or _open_mpi() or _pmi() or _slurm()
    # A program may start more ranks itself, as Lightning does. Those ranks inherit the outer
    # launcher's variables, which then describe too small a job.
    inner = _process_group() or _lightning(job)
    if inner and (not job or inner.size > job.size):
        job = inner._replace(multi_node=inner.multi_node or bool(job and job.multi_node))
    elif inner and job and inner.size == job.size:
        job = job._replace(rank=inner.rank if _env("RANK") else job.rank, store=inner.store)
    if not job:
        raise InvalidArgumentError(_why_no_job())
    if job.size == 1 and not _env("TORCHELASTIC_RUN_ID"):
        _check_single_rank(started=inner is not None)
    return job


def _torchrun() -> Job | None:
    if not (_env("RANK") and _env("WORLD_SIZE")):
        return None
    size = _env_int("WORLD_SIZE")
    multi_node = _is_multi_node(size, "LOCAL_WORLD_SIZE", _env("MASTER_ADDR"))
    ids = ["TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"]
    # torchrun counts restarts separately on each node, so the count cannot identify a job on
    # several nodes. There, the deaths of the old workers break their group before the new workers
    # can join it.
    ids += [] if multi_node else ["TORCHELASTIC_RESTART_COUNT", "SLURM_JOB_ID", "SLURM_STEP_ID"]
    return Job(_job_name("torchrun", *map(_env, ids)), size, _env_int("RANK"), multi_node)


def _open_mpi() -> Job | None:
    if not _env("OMPI_COMM_WORLD_RANK"):
        return None
    size = _env_int("OMPI_COMM_WORLD_SIZE")
    multi_node = _env_int("OMPI_COMM_WORLD_LOCAL_SIZE", size) < size
    # Before version 5, a job's number has only 16 random bits. The key has 128.
    ids = "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"
    return Job(
        _job_name("mpi", *map(_env, ids)), size, _env_int("OMPI_COMM_WORLD_RANK"), multi_node
    )


def _pmi() -> Job | None:
    """Detect Hydra, which is the mpiexec of MPICH and Intel MPI, or another PMI launcher.

    Under Slurm, Hydra runs one task on each node, and that task starts the node's ranks.
    """
    hydra = bool(_env("MPI_LOCALNRANKS"))
    if not (hydra or _env("PMI_RANK")):
        return None
    if not _env("PMI_SIZE"):
        raise InvalidArgumentError(
            "mpiexec has not set PMI_SIZE: run it without -pmi-port, or set RANK and WORLD_SIZE"
        )
    size, rank = _env_int("PMI_SIZE"), _env_int("PMI_RANK")
    if not hydra and (step := _slurm()) and step.size == size:  # It is `srun --mpi=pmi2`.
        return step
    # MPICH sets no job id, but each of its proxies has mpiexec's port on its command line.
    job_id = _env("I_MPI_HYDRA_UUID") or _search_ancestors(
        r"hydra_pmi_proxy .*--control-port (\S+)"
    )
    ids = [job_id] if job_id else map(_env, ["PMI_JOBID", "SLURM_JOB_ID", "MASTER_PORT"])
    multi_node = _is_multi_node(size, "MPI_LOCALNRANKS", _env("MASTER_ADDR"))
    return Job(_job_name("mpi", *ids), size, rank, multi_node)


def _slurm() -> Job | None:
    """Detect a task that srun started. Batch scripts and salloc's shell also have SLURM_PROCID."""
    if not _env("SLURM_PROCID") or _env_int("SLURM_STEP_ID", _SPECIAL_STEPS) >= _SPECIAL_STEPS:
        return None
    # A script that was submitted from a task inherits all of that task's variables.
    if _search_ancestors(r"^slurmstepd: \[\d+\.(\w+)") == "batch":
        return None
    size = _env_int("SLURM_STEP_NUM_TASKS" if _env("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS")
    ids = "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURM_CLUSTER_NAME"
    title = _job_name("slurm", *map(_env, ids))
    return Job(title, size, _env_int("SLURM_PROCID"), _slurm_nodes() > 1)


def _process_group() -> Job | None:
    """Detect PyTorch's default process group, if the program has initialised it."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    size, rank = dist.get_world_size(), dist.get_rank()
    if not isinstance(store, dist.TCPStore):
        multi_node = _is_multi_node(size, "LOCAL_WORLD_SIZE", _env("MASTER_ADDR"))
        return Job(_job_name("torch", "", getattr(store, "path", "")), size, rank, multi_node)
    multi_node = _is_multi_node(size, "LOCAL_WORLD_SIZE", store.host)
    title = _job_name("torch", store.host, str(store.port))
    return Job(title, size, rank, multi_node, (store.host, store.port))


def _lightning(outer: Job | None) -> Job | None:
    """Detect Lightning, which sets neither RANK nor the number of ranks on each node."""
    if _env("RANK") or not (_env("LOCAL_RANK") and _env("WORLD_SIZE")):
        return None
    size, node = _env_int("WORLD_SIZE"), _env_int("NODE_RANK", 0)
    if outer and outer.size >= size:
        return None
    nodes = outer.size if outer else 1
    if node >= nodes and not _env("LOCAL_WORLD_SIZE"):
        raise InvalidArgumentError(
            f"NODE_RANK and LOCAL_RANK do not give this process's rank: {_AFTER_LIGHTNING}, "
            "or set LOCAL_WORLD_SIZE to the number of ranks on each node"
        )
    rank = node * _env_int("LOCAL_WORLD_SIZE", size // max(nodes, 1)) + _env_int("LOCAL_RANK")
    host, port = _env("MASTER_ADDR"), _env("MASTER_PORT")
    return Job(
        _job_name("torch", host, port), size, rank, _is_multi_node(size, "LOCAL_WORLD_SIZE", host)
    )


def _check_single_rank(*, started: bool) -> None:
    """Raise if there may be other ranks, since a group of one would pass every barrier at once."""
    alone = "or, if this process does work alone, use Group(name, 1, 0)"
    limits = {"WORLD_SIZE": 1, "PMI_SIZE": 1, "OMPI_COMM_WORLD_SIZE": 1, "LOCAL_RANK": 0}
    for variable, limit in limits.items():
        if _env(variable).isdecimal() and _env_int(variable) > limit:
            raise InvalidArgumentError(
                f"the launcher says that this process is alone, but {variable} is "
                f"{_env(variable)}: set RANK and WORLD_SIZE in each rank, {alone}"
            )
    # Lightning leaves the launch to Slurm, except in a job that is named like a shell.
    by_slurm = _env("SLURM_NTASKS") and _env("SLURM_JOB_NAME") not in ("bash", "interactive")
    if sys.modules.keys() & _LIGHTNING and not (started or by_slurm or _env("LOCAL_RANK")):
        raise InvalidArgumentError(
            f"Lightning may yet start more ranks: {_AFTER_LIGHTNING}, {alone}"
        )


def _why_no_job() -> str:
    if sys.modules.keys() & _LIGHTNING:
        return f"Lightning has not started several ranks: {_AFTER_LIGHTNING}"
    if _env("SLURM_JOB_ID"):
        return (
            "this process is in a Slurm job's script or shell, and is not one of its tasks: "
            "start it with srun, torchrun or mpirun"
        )
    return (
        "no launcher has started this process: run it with torchrun, mpirun or srun, "
        "or set RANK and WORLD_SIZE"
    )


def _is_multi_node(size: int, local_size_variable: str, master: str) -> bool:
    if _env(local_size_variable):
        return _env_int(local_size_variable) < size
    return bool(master and not network.is_loopback(master)) or _slurm_nodes() > 1


def _slurm_nodes() -> int:
    return _env_int("SLURM_STEP_NUM_NODES", _env_int("SLURM_NNODES", 1))


def _search_ancestors(pattern: str) -> str:
    """Return the pattern's first group from the nearest ancestor whose command line matches."""
    process = Path(f"/proc/{os.getppid()}")
    with suppress(OSError):  # The walk ends at pid 0, or at a process that is hidden or gone.
        for _ in range(_MAX_ANCESTORS):
            command = os.fsdecode((process / "cmdline").read_bytes()).replace("\0", " ")
            if found := re.search(pattern, command):
                return found[1]
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            process = process.with_name(parent.decode())
    return ""


def _job_name(launcher: str, *ids: str) -> str:
    import hashlib

    digest = hashlib.sha256(ascii(list(ids)).encode()).hexdigest()[:12]
    shown = "".join(c for c in ids[0] if c.isascii() and (c.isalnum() or c in "-_."))
    return "-".join(filter(None, [launcher, shown[:36], digest]))


def _env(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _env_int(variable: str, default: int | None = None) -> int:
    text = _env(variable)
    if text.isascii() and text.isdigit() and len(text) <= 10:
        return int(text)
    if not text and default is not None:
        return default
    raise InvalidArgumentError(f"{variable} should be a whole number, not {quote(text)}")
