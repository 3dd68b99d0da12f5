"""Where a daemon keeps its files by default, and what else on the machine removes files."""

import shutil
import subprocess

import psutil
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import has_pattern, held, hold, pattern

pytestmark = pytest.mark.operations


def test_tmpfiles_leaves_a_running_daemons_files(box, need):
    need("systemd-tmpfiles")
    daemon = box.serve(gpu_capacity=0, state_dir=box.folder / "0" / "state")
    box.client().put("x", pattern(MiB)).swap_out()
    (bystander := daemon.address.with_name("other") / "file").parent.mkdir()
    bystander.touch()
    rule = f"d {daemon.address.parent} - - - 0\n"
    before = set(daemon.address.parent.glob("*/*"))
    subprocess.run(["systemd-tmpfiles", "--clean", "-"], input=rule, text=True, check=True)
    assert before - set(daemon.address.parent.glob("*/*")) == {bystander}
    daemon.address.with_name("daemon.log").touch()
    assert has_pattern(box.client().get("x"))


def test_jobs_go_on_when_the_runtime_directory_is_removed(box, transport):
    daemon, worker = box.serve(gpu_capacity=0), box.worker()
    worker(lambda: ml.put("x", pattern(MiB)) and hold("own", ml.alloc(MiB, "cpu")))
    shutil.rmtree(daemon.address)
    assert worker(lambda: ml.put("y", pattern(MiB, 1)).size + held("own").size) == 2 * MiB
    wait_until(lambda: not psutil.pid_exists(daemon.pid))
    daemon.follow()
    assert box.worker()(lambda: has_pattern(ml.get("x")) and has_pattern(ml.get("y"), 1))


@pytest.mark.parametrize("name", ["local.sock", "grpc.sock"])
def test_a_socket_that_is_removed_comes_back(box, name):
    daemon = box.serve(gpu_capacity=0)
    (daemon.address / name).unlink()
    wait_until(lambda: not psutil.pid_exists(daemon.pid))
    daemon.follow()
    assert (daemon.address / name).is_socket()


@pytest.mark.parametrize("then", ["stop", "login"])
def test_a_daemon_that_was_upgraded_in_the_logins_directory_loses_nothing(machine, then):
    old, config = machine.login / "memlease", machine.home / "config.toml"
    config.write_text(f'runtime_dir = "{old}"')
    machine.run(f"memlease serve --config {config} >&2 & memlease health --runtime-dir {old}")
    config.write_text("")  # As after an upgrade, only its lock keeps it there.
    job = machine.worker()
    job(lambda: ml.put("x", pattern(MiB)) and None)
    pid = job(ml.stats)["daemonPid"]
    if then == "stop":
        job.kill()
        machine.run("memlease stop")
    else:
        shutil.rmtree(old)
        wait_until(lambda: not psutil.pid_exists(pid) and (old / "local.sock").exists())
    assert machine.worker()(lambda: has_pattern(ml.get("x")))


def test_a_logout_does_not_cut_off_a_job(machine):
    job = machine.worker()
    job(lambda: ml.put("x", pattern(MiB)) and None)
    pid = job(ml.stats)["daemonPid"]
    shutil.rmtree(machine.login)
    assert job(lambda: ml.put("y", b"1") and ml.stats()["daemonPid"]) == pid
    assert machine.worker()(lambda: has_pattern(ml.get("x")))


def test_a_stopped_daemons_files_are_where_nothing_ages(machine):
    machine.worker()(lambda: ml.put("x", pattern(MiB)) and None)
    machine.stop_everything()
    assert list(machine.home.glob(".local/state/memlease/*/*.swap"))
    machine.run("rm -rf /tmp/memlease* /var/tmp/memlease*")
    assert machine.worker()(lambda: has_pattern(ml.get("x")))


@pytest.mark.standin  # It needs four GPUs.
def test_each_batch_job_has_its_own_daemon(machine):
    jobs = [{}, {"SLURM_JOB_ID": "1"}, {"SLURM_JOB_ID": "2"}, {"PBS_JOBID": "1.server"}]
    workers = [machine.worker(**job, CUDA_VISIBLE_DEVICES=str(n)) for n, job in enumerate(jobs)]
    for seed, worker in enumerate(workers):
        worker(lambda seed: ml.put("x", pattern(MiB, seed), device="gpu0") and None, seed)
    assert len({worker(ml.stats)["devices"][1]["uuid"] for worker in workers}) == 4
    machine.run("memlease stop", **jobs[1])
    assert machine.worker(**jobs[2], CUDA_VISIBLE_DEVICES="2")(lambda: has_pattern(ml.get("x"), 2))


def test_a_jobs_daemon_removes_the_files_of_jobs_that_have_ended(machine):
    squeue = machine.home / "squeue"
    squeue.write_text("#!/bin/sh\nprintf '2\\n3\\n'\n")
    squeue.chmod(0o755)
    for job in "12":
        (worker := machine.worker(SLURM_JOB_ID=job))(lambda: ml.put("x", pattern(MiB)) and None)
        worker.kill()
        machine.run("memlease stop", SLURM_JOB_ID=job)
    machine.worker(SLURM_JOB_ID="3", PATH=str(machine.home))(ml.stats)
    wait_until(lambda: "slurm-1" not in machine.run("ls /tmp /var/tmp"))
    assert machine.worker(SLURM_JOB_ID="2")(lambda: has_pattern(ml.get("x")))
