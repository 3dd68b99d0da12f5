"""The wheel of `make dist`, installed over release 0.1.0 while its daemon and workers run.

It follows the manual's steps, with the daemon in its default places.
"""

import json
import os
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import fill, has_pattern, held, hold, pattern

pytestmark = [pytest.mark.dist, pytest.mark.standin, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
RELEASE = "300d0a766e9a32f224e214ac2b394cb25601af68"
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
SIZE = 4 * MiB
DEVICES = "cpu", "gpu0"
# The device and the state of each buffer that 0.1.0 puts. The pinned tier has room for one.
BUFFERS = {
    "host": ("cpu", "resident"),
    "host, viewed": ("cpu", "resident"),
    "host, on disk": ("cpu", "disk"),
    "gpu": ("gpu0", "resident"),
    "gpu, viewed": ("gpu0", "resident"),
    "gpu, pinned": ("gpu0", "pinned_host"),
    "gpu, on disk": ("gpu0", "disk"),
}


@pytest.fixture
def old_wheel(need):
    """It is built once, and without optimisation, which is quicker."""
    folder = ROOT / "build" / RELEASE
    if not list(folder.glob("*.whl")):
        folder.mkdir(parents=True, exist_ok=True)
        source = folder / "source.tar"
        archived = subprocess.run(["git", "archive", "--output", source, RELEASE], cwd=ROOT)
        need("the history of the repository", archived.returncode == 0)
        flags = ["--no-deps", "--no-build-isolation", "--config-settings=cmake.build-type=None"]
        subprocess.run([*PIP, "wheel", *flags, source], cwd=folder, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture
def python(box):
    """Of a new environment, which borrows every package but memlease from this one."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", box.folder / "venv"], check=True)
    (site,) = box.folder.glob("venv/lib/*/site-packages")
    borrowed = Path(np.__file__).parents[1]
    (site / "borrowed.pth").write_text(str(borrowed))
    (site / "nvidia").symlink_to(borrowed / "nvidia")  # CuPy looks only in its own site.
    return box.folder / "venv/bin/python"


def install(python, wheel):
    flags = ["--no-deps", "--force-reinstall", "--no-compile"]
    subprocess.run([*PIP, "--python", python, "install", *flags, wheel], check=True)


def test_a_live_upgrade_from_0_1_0_keeps_everything(box, machine, python, old_wheel):
    def memlease(arguments):
        return machine.run(f"{python.parent}/memlease {arguments}", **box.gpus.env())

    def listed(command, key):
        return json.loads(memlease(f"{command} --json"))[key]

    def failures():
        events = map(json.loads, memlease("events --json").splitlines())
        return [(e["kind"], e["pid"]) for e in events if "DAEMON" not in e["kind"]]

    def serve():
        command = [python.parent / "memlease", "serve", "--supervise", "--pinned-capacity=5MiB"]
        with log.open("w") as file:
            hold("supervisor", subprocess.Popen(command, stderr=file))
        return held("supervisor").pid

    def put_buffers():
        for seed, (name, (device, state)) in enumerate(BUFFERS.items()):
            buffer = ml.put(name, pattern(SIZE, seed), device=device)
            if state != "resident":
                buffer.swap_out()
            if "viewed" in name:
                hold(name, ml.get(name))
        ml.put("small", b"bytes")
        ml.put("dict", {"weight": np.arange(6).reshape(2, 3)})
        ml.put("passing", b"until its worker exits", persistent=False)

    def check_buffers():
        assert bytes(ml.get("small")) == b"bytes" and ml.get("dict")["weight"][1, 2] == 5
        return [name for seed, name in enumerate(BUFFERS) if not has_pattern(ml.get(name), seed)]

    def allocate():
        for device in DEVICES:
            with ml.region(f"asleep on {device}", device) as region:
                array = fill(ml.empty(SIZE, "u1", device), 20)
            region.sleep()
            hold(device, (region, array, fill(ml.empty(SIZE, "u1", device), 21)))

    def wake_and_go_on():
        for device in DEVICES:
            region, slept, stayed = held(device)
            region.wake()
            region.sleep()
            region.wake()
            assert has_pattern(slept, 20) and has_pattern(stayed, 21)
            ml.put(f"later on {device}", fill(ml.empty(2 * SIZE, "u1", device), 22))

    def join_group(rank):
        hold("group", ml.Group("pair", 2, rank))

    log = box.folder / "log"
    install(python, old_wheel)
    shell = machine.worker(python)
    supervisor = shell(serve)
    memlease("health --timeout 100")
    writer, sleeper, waiter = old = [machine.worker(python) for _ in range(3)]
    assert "site-packages/memlease/_client.py" in writer(lambda: ml._client.__file__)
    writer(put_buffers)
    sleeper(allocate)
    writer(join_group, 0)
    sleeper(join_group, 1)
    waiter(lambda: len(ml.list_buffers()))
    waiter.start(lambda: bytes(ml.get("news", timeout=100)))
    memlease("quota blue cpu 64MiB")
    before = listed("stats", "leases")

    (wheel,) = ROOT.glob("dist/*.whl")
    install(python, wheel)
    os.kill(supervisor, signal.SIGUSR2)
    wait_until(lambda: log.read_text().count(" serving at ") == 2)
    assert f"is serving, release {VERSION}" in memlease("doctor")

    def held_by(leases):
        fields = "pid", "reservedBytes", "liveBytes", "pinnedHostBytes", "diskBytes"
        return sorted([int(lease[field]) for field in fields] for lease in leases)

    # The new commands see what the old daemon had.
    buffers = {each["name"]: each for each in listed("ls", "buffers")}
    assert buffers.keys() == {*BUFFERS, "small", "dict", "passing"}
    for name, (_, state) in BUFFERS.items():
        assert buffers[name]["state"] == f"BUFFER_STATE_{state.upper()}"
        assert buffers[name]["readerPids"] == [writer.pid] * ("viewed" in name)
    leases = listed("ps", "leases")
    assert held_by(leases) == held_by(before)
    assert sum(int(lease["mappedBytes"]) for lease in leases) == 2 * SIZE
    assert memlease("ps").count("python -c") == len(old)
    assert "int64  (2, 3)" in memlease("describe dict")
    assert f"pid {writer.pid}  python" in memlease("describe 'gpu, viewed'")
    assert "64 MiB" in memlease("quota blue")
    assert memlease("rm --unused-for 1h --dry-run").startswith("would delete 0")

    # Old and new workers go on, and read each other's values.
    new = machine.worker(python)
    assert new(check_buffers) == writer(check_buffers) == []
    assert writer(lambda: has_pattern(held("host, viewed"), 1))
    assert writer(lambda: has_pattern(held("gpu, viewed"), 4))
    sleeper(wake_and_go_on)
    assert new(lambda: all(has_pattern(ml.get(f"later on {each}"), 22) for each in DEVICES))
    writer.start(lambda: held("group").barrier(30))
    sleeper(lambda: held("group").barrier(30))
    writer.result()
    new(lambda: [ml.put(f"small {n}", np.arange(n)) for n in range(100)] and None)
    new(lambda: ml.put("news", b"upgraded") and None)
    assert waiter.result() == b"upgraded"
    assert waiter(lambda: ml.get("small 99").tolist()) == [*range(99)]

    # The old supervisor still keeps the memory through a crash.
    os.kill(new(lambda: ml.stats()["daemonPid"]), signal.SIGKILL)
    assert waiter(check_buffers) == new(check_buffers) == []

    # A worker that exits in order has not died, whatever its release.
    for worker in old:
        worker(lambda: len(ml.list_buffers()))
        assert worker.exit() == 0
    new.kill()
    wait_until(lambda: not listed("ps", "leases"))
    assert failures() == [("EVENT_KIND_WORKER_DIED", new.pid)]

    # After a stop, the next daemon has the new default address, the buffers and the history.
    memlease("stop")
    assert shell(lambda: held("supervisor").wait(30)) == 0
    assert "Traceback" not in log.read_text()
    assert machine.worker(python)(check_buffers) == []
    assert (machine.tmp / "memlease-0/local.sock").exists()
    shown = memlease("ls 2>&1")
    assert "later on gpu0" in shown and "passing" not in shown and "blue" not in shown
    assert failures() == [("EVENT_KIND_WORKER_DIED", new.pid)]
