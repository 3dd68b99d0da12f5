"""`Group.from_env` under the launchers themselves. Each runs in namespaces of the test's own."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness import TIMEOUT

pytestmark = pytest.mark.slow

TOOLS = Path(__file__).parents[2] / ".tools"  # As `.ci/run` fills it.
REPORT = """
import json, os, sys
import memlease as ml

def report(label=None):
    try:
        with ml.Group.from_env() as group:
            ranks = [int(each) for each in group.all_gather(b"%d" % group.rank, timeout=60)]
            outcome = [group.name, group.coordinator, ranks]
    except ValueError as error:
        outcome = str(error)
    with open("reports", "a") as file:
        file.write(json.dumps([label or sys.argv[1], outcome]) + "\\n")

if __name__ == "__main__":
    report()
"""
FABRIC = """
import os, sys
from lightning.fabric import Fabric
from report import report

def work(_):
    report("launched")

if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ:
        report("early")
    Fabric(accelerator="cpu", strategy=sys.argv[1], devices=2).launch(work)
"""
SLURM_CONF = """
ClusterName=test
SlurmctldHost=node(127.0.0.1)
NodeName=node NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=node Default=YES
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
StateSaveLocation=/run
SlurmdSpoolDir=/run/spool
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
"""


@pytest.fixture
def run(box, need):
    """Runs a shell script, and gives what was reported under each label."""

    def run(script, *tools):
        for tool in tools:
            need(f"{tool} in .tools", (TOOLS / tool).exists())
        setup = [
            "ip link set lo up",
            # Slurm resolves no address on a machine that has only loopback.
            "ip link add cable type veth && ip address add 192.0.2.1/24 dev cable",
            "hostname node && echo 127.0.0.1 localhost node > hosts",
            "mount --bind hosts /etc/hosts",
        ]
        if "slurm" in tools:
            (box.folder / "slurm.conf").write_text(SLURM_CONF)
            setup += [
                f"mount -t overlay -o lowerdir={(TOOLS / 'slurm/usr').resolve()}:/usr none /usr",
                "mount -t tmpfs none /run",
                "export SLURM_CONF=$PWD/slurm.conf",
                "slurmctld-wlm && slurmd-wlm",
            ]
        env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "TOOLS": str(TOOLS)}
        env |= {"MEMLEASE_ADDRESS": str(box.folder / "run"), "HOME": str(box.folder)}
        env |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "SHELL": "/bin/sh"}
        command = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        command += ["bash", "-ec", "\n".join([*setup, script])]
        subprocess.run(command, cwd=box.folder, env=env, timeout=8 * TIMEOUT, check=True)
        reports = {}
        for label, outcome in map(json.loads, (box.folder / "reports").read_text().splitlines()):
            reports.setdefault(label, []).append(outcome)
        return reports

    need("root", os.geteuid() == 0)
    need("ip")
    (box.folder / "report.py").write_text(REPORT)
    (box.folder / "fit.py").write_text(FABRIC)
    return run


def met(outcomes, size):
    """Checks that all were in one group of that size, and gives its name and coordinator."""
    name, coordinator, _ = outcomes[0]
    assert outcomes == [[name, coordinator, list(range(size))]] * size
    return name, coordinator


@pytest.mark.parametrize("mpi", ["mpich", "impi_rt", "openmpi"])
def test_two_mpi_jobs_on_one_node_each_meet(run, mpi):
    flags = "--allow-run-as-root --oversubscribe" if mpi == "openmpi" else ""
    launch = f"PATH=$PATH:$TOOLS/{mpi}/bin $TOOLS/{mpi}/bin/mpiexec {flags} -n 3 python report.py"
    reports = run(f"{launch} one & {launch} two; wait $!", mpi)
    assert met(reports["one"], 3) != met(reports["two"], 3)


@pytest.mark.parametrize("mpi", ["mpich", "impi_rt"])
def test_hydra_on_two_nodes(box, run, mpi):
    rank = "sh -c 'MEMLEASE_ADDRESS=$PWD/node$((PMI_RANK / 2)) python report.py job'"
    # In place of ssh, it drops the options and the host, and runs the rest here.
    (ssh := box.folder / "ssh").write_text(
        '#!/bin/bash\nwhile [[ $1 == -* ]]; do shift; done; shift; eval "$@"'
    )
    ssh.chmod(0o755)
    nodes = f"-launcher ssh -launcher-exec {ssh} -hosts 127.0.0.2,127.0.0.3"
    reports = run(
        f"export MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 PATH=$PATH:$TOOLS/{mpi}/bin\n"
        f"$TOOLS/{mpi}/bin/mpiexec {nodes} -ppn 2 -n 4 {rank}",
        mpi,
    )
    assert met(reports["job"], 4)[1] == "udp://127.0.0.1:29500"


def test_only_sruns_tasks_are_ranks_of_a_slurm_job(run):
    script = [
        "python report.py script",
        "srun python report.py srun",
        "srun --mpi=pmi2 python report.py pmi2",
        "srun -n 1 python report.py single",
        "$TOOLS/mpich/bin/mpiexec -n 2 python report.py mpich",
        "PATH=$PATH:$TOOLS/impi_rt/bin $TOOLS/impi_rt/bin/mpiexec -n 2 python report.py intel",
    ]
    reports = run(
        f"sbatch -n 2 --wrap {shlex.quote('; '.join(script))}\n"
        "srun -n 1 sbatch -n 2 --wrap 'python report.py nested'\n"
        "salloc -n 2 <<< 'python report.py shell; exit'",  # It queues behind the others.
        *("slurm", "mpich", "impi_rt"),
    )
    for label in "script", "nested", "shell":
        assert "not one of its tasks" in reports[label][0]
    assert len({met(reports[label], 2) for label in ("srun", "pmi2", "mpich", "intel")}) == 4
    met(reports["single"], 1)


@pytest.mark.parametrize(
    ("outer", "tools", "strategy"),
    [
        ("", [], "ddp"),
        ("srun -n 1 --job-name=interactive", ["slurm"], "ddp"),
        ("$TOOLS/mpich/bin/mpiexec -n 1", ["mpich"], "ddp_spawn"),
    ],
    ids=["alone", "in one task", "spawned"],
)
def test_lightnings_ranks_meet_and_its_first_does_not_pass_alone(run, outer, tools, strategy):
    reports = run(f"{outer} python fit.py {strategy}", *tools)
    assert all("after Fabric.launch()" in each for each in reports["early"])
    met(reports["launched"], 2)


@pytest.mark.parametrize(
    "rendezvous",
    ["--master-addr=127.0.0.1 --node-rank=$n", "--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1"],
    ids=["static", "c10d"],
)
def test_torchrun_on_two_nodes_beside_a_job_on_the_next_port(run, rendezvous):
    reports = run(
        "python -m http.server --bind 127.0.0.1 29501 &\n"
        "for n in 0 1; do MEMLEASE_ADDRESS=$PWD/node$n python -m torch.distributed.run --nnodes=2 "
        f"--nproc-per-node=2 {rendezvous} report.py job & agents+=($!); done\n"
        'wait "${agents[@]}"'
    )
    assert met(reports["job"], 4)[1].startswith("store://")
