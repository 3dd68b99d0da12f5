"""`Group.from_env` given each launcher's variables, and what a `Group` checks and shows."""

import json
import os
import pickle
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

import memlease as ml
from harness import wait_until
from harness.daemon import cli
from harness.groups import Job, failure_of
from memlease_common.groups.protocol import BARRIER

pytestmark = pytest.mark.operations

TORCHRUN = {
    "RANK": "1",
    "WORLD_SIZE": "4",
    "LOCAL_WORLD_SIZE": "4",
    "MASTER_ADDR": "localhost",
    "MASTER_PORT": "29500",
    "TORCHELASTIC_RUN_ID": "none",
    "TORCHELASTIC_RESTART_COUNT": "0",
}
MPI = {
    "OMPI_COMM_WORLD_RANK": "2",
    "OMPI_COMM_WORLD_SIZE": "3",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "3",
    "PMIX_NAMESPACE": "prterun-node-77@1",
}
SLURM = {
    "SLURM_PROCID": " 5\r",
    "SLURM_NTASKS": "8",
    "SLURM_STEP_NUM_NODES": "1",
    "SLURM_JOB_ID": "41",
    "SLURM_STEP_ID": "0",
}
BATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_JOB_ID": "41"}
ONE_TASK = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1"}
INTEL = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2", "I_MPI_HYDRA_UUID": "81"}
LIGHTNING = {"LOCAL_RANK": "1", "NODE_RANK": "0", "WORLD_SIZE": "6", "MASTER_PORT": "40001"}


@pytest.fixture
def from_env(box, monkeypatch):
    # Another test may have imported Lightning, which changes what `from_env` reports.
    for name in "lightning", "lightning_fabric", "pytorch_lightning":
        monkeypatch.delitem(sys.modules, name, raising=False)

    def build(variables, *arguments):
        env = {"MEMLEASE_ADDRESS": str(box.folder), **variables}
        with mock.patch.dict(os.environ, env, clear=True), ml.Group.from_env(*arguments) as group:
            return group

    return build


@pytest.fixture
def job(box):
    with Job(box) as job:
        yield job


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (TORCHRUN, (1, 4)),
        (MPI | SLURM, (2, 3)),
        (SLURM, (5, 8)),
        (SLURM | TORCHRUN, (1, 4)),
        (ONE_TASK, (0, 1)),
        (ONE_TASK | INTEL, (1, 2)),
        (ONE_TASK | {"PMI_RANK": "1", "PMI_SIZE": "2"}, (1, 2)),
        (LIGHTNING, (1, 6)),
        (BATCH | LIGHTNING, (1, 6)),
        (ONE_TASK | LIGHTNING, (1, 6)),
        (SLURM | {"LOCAL_RANK": "1", "WORLD_SIZE": "8"}, (5, 8)),
        (INTEL | LIGHTNING | {"NODE_RANK": "1"}, (4, 6)),
        (INTEL | TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"}, (0, 1)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(from_env, variables, place):
    group = from_env(variables)
    assert (group.rank, group.size, group.coordinator) == (*place, None)


@pytest.mark.parametrize(
    ("variables", "rank", "marks"),
    [
        (TORCHRUN, "RANK", ["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"]),
        (MPI, "OMPI_COMM_WORLD_RANK", ["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"]),
        (SLURM, "SLURM_PROCID", ["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"]),
        (INTEL, "PMI_RANK", ["I_MPI_HYDRA_UUID"]),
        (LIGHTNING, "LOCAL_RANK", ["MASTER_PORT"]),
    ],
)
def test_jobs_and_their_restarts_are_kept_apart(from_env, variables, rank, marks):
    name = from_env(variables).name
    assert from_env(variables | {rank: "0"}).name == name
    others = {from_env(variables | {mark: "7"}).name for mark in marks}
    assert len({name, from_env(variables, "readers").name, *others}) == len(marks) + 2


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({}, "torchrun, mpirun or srun"),
        (TORCHRUN | {"RANK": "one"}, "RANK should be a whole number"),
        (TORCHRUN | {"RANK": "4"}, "rank 4 of 4"),
        (SLURM | {"SLURM_STEP_NUM_NODES": "2"}, "MEMLEASE_COORDINATOR"),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "MEMLEASE_COORDINATOR"),
        (INTEL | {"MPI_LOCALNRANKS": "1"}, "MEMLEASE_COORDINATOR"),
        (BATCH, "not one of its tasks"),
        (ONE_TASK | {"SLURM_STEP_ID": "4294967290"}, "not one of its tasks"),
        (ONE_TASK | {"MPI_LOCALNRANKS": "2", "PMI_ID": "0"}, "-pmi-port"),
        (ONE_TASK | {"LOCAL_RANK": "1"}, "alone, but LOCAL_RANK is 1"),
        (ONE_TASK | {"WORLD_SIZE": "2"}, "alone, but WORLD_SIZE is 2"),
        (INTEL | {"RANK": "0", "WORLD_SIZE": "1"}, "alone, but PMI_SIZE is 2"),
        (LIGHTNING | {"NODE_RANK": "1"}, "LOCAL_WORLD_SIZE"),
        (MPI | {"MEMLEASE_COORDINATOR": "http://a:1"}, "etcd://HOST:PORT"),
    ],
)
def test_a_launch_that_cannot_work_is_explained(from_env, variables, remedy):
    with pytest.raises(ValueError, match=remedy):
        from_env(variables)


def test_a_group_outlasts_its_daemon_and_its_stall_is_shown_with_or_without_one(box):
    daemon = box.serve(gpu_capacity=0)
    with Job(box) as job:
        job.name = "evil\x1b[2J[bold]/../name"
        groups = [job.rank(rank, 4, daemon.address) for rank in range(4)]
        job.run(groups)
        waiters = job.start(groups[:3])
        (seen,) = wait_until(
            lambda: [each for each in daemon.stats()["groups"] if each["missingRanks"] == [3]]
        )
        assert (seen["name"], seen["generation"], seen["waitingRanks"]) == (job.name, 1, [0, 1, 2])
        shown = cli("groups", "--runtime-dir", daemon.address).stdout
        row = r"\nevil\\x1b\[2J\[bold\]/\.\./name +4 +1 +0-2 +3 \(pid (\d+)\) +\d+\.\ds"
        assert int(re.search(row, shown)[1]) == os.getpid()

        daemon.stop(signal.SIGKILL)
        shown = cli("groups", "--json", "--runtime-dir", daemon.address).stdout
        assert json.loads(shown)["groups"][0]["waitedSeconds"] > seen["waitedSeconds"]
        daemon.start()
        assert daemon.stats()["groups"][0]["missingRanks"] == [3]
        groups[3].barrier()
        assert [waiter.result() for waiter in waiters] == [None] * 3
    assert daemon.stats()["groups"] == []


def test_a_killed_rank_can_be_replaced_and_a_killed_group_leaves_no_page(job):
    old = job.rank(0, 2)
    job.worker(1, 2).kill()
    assert job.seen_from(0).missing_ranks == [1]
    last = job.worker(1, 2)  # Before the survivor has noticed.
    assert failure_of(job.start([old])).missing_ranks == [1]
    old.close()
    assert job.seen_from(0).local_ranks == [1]
    last.kill()
    assert job.seen_from(0) is None
    assert not list(job.node(0).glob("groups/*"))


def test_a_rank_outlives_the_thread_that_built_it(job):
    with ThreadPoolExecutor(1) as brief:
        groups = brief.submit(job.ranks, 2).result()
    assert job.run(groups) == [None, None]


def test_a_rank_that_enters_a_round_again_counts_once(job):
    group = job.rank(0, 2)
    group._member.state.arrive(BARRIER, 0)  # As when a second Ctrl-C cuts the clean-up short.
    assert failure_of(job.start([group], lambda group: group.barrier(0))).missing_ranks == [1]


def test_a_bad_call_leaves_the_group_whole(job):
    (group,) = job.ranks(1)
    for kind, call in [
        (ValueError, lambda: group.broadcast(bytes((64 << 10) + 1))),
        (ValueError, lambda: group.broadcast(b"", root=1)),
        (ValueError, lambda: group.barrier(-1)),
        (ValueError, lambda: group.barrier(float("nan"))),
        (TypeError, lambda: group.all_gather("text")),
        (TypeError, lambda: pickle.dumps(group)),
    ]:
        with pytest.raises(kind):
            call()
    assert group.all_gather(bytearray(b"whole")) == [b"whole"]
    group.close()
    with pytest.raises(ml.BarrierError, match="closed"):
        group.barrier()


@pytest.mark.parametrize(
    "arguments", [("", 2, 0), ("x" * 256, 2, 0), ("g", 0, 0), ("g", 2, -1), ("g", 65_537, 0)]
)
def test_an_impossible_group_is_refused(arguments):
    with pytest.raises(ValueError):
        ml.Group(*arguments)
