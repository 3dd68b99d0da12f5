"""A stop saves every buffer, or says which it cannot save."""

import os
import signal
import subprocess

import psutil
import pytest

import memlease as ml
from harness import TIMEOUT, MiB, wait_until
from harness.daemon import MEMLEASE
from harness.inside import drop, fill, has_pattern, held, hold, pattern
from memlease_common.runtime import is_locked

pytestmark = pytest.mark.operations

# The daemon's copies to disk wait for as long as this file exists.
HELD_UP = (
    "import os, time; from memlease_server import engine; copy = engine.copy; "
    "wait = lambda: [time.sleep(0.01) for _ in iter(lambda: os.path.exists({!r}), False)]; "
    "engine.copy = lambda *a: (wait(), copy(*a))"
)


def stop_by_command(box):
    assert box.cli("stop").returncode == 0
    assert box.daemon.process.wait(TIMEOUT) == 0


def kill_the_supervisor(box):
    box.daemon.process.kill()
    wait_until(lambda: not is_locked(box.daemon.address))


@pytest.mark.gpu_first
@pytest.mark.parametrize(
    "stop", [stop_by_command, lambda box: box.daemon.stop(signal.SIGTERM), kill_the_supervisor]
)
def test_the_next_daemon_serves_every_persistent_buffer(box, device, stop):
    daemon, worker = box.serve(), box.worker()

    def put():
        ml.put("resident", {"a": pattern(3 * MiB, 1)}, device=device)
        ml.put("swapped", pattern(MiB, 2), device=device).swap_out()
        ml.put("tiny", pattern(1, 3), device=device)
        ml.put("temporary", pattern(MiB), device=device, persistent=False)

    def are_right():
        arrays = ml.get("resident")["a"], ml.get("swapped"), ml.get("tiny")
        return [has_pattern(array, seed) for seed, array in enumerate(arrays, 1)]

    worker(put)
    worker.kill()
    stop(box)
    daemon.start()
    reader = box.worker()
    assert reader(lambda: [each.name for each in ml.list_buffers()]) == [
        "resident",
        "swapped",
        "tiny",
    ]
    assert reader(are_right) == [True] * 3 and "lost" not in daemon.log


def test_a_buffer_in_use_stays_shared_through_a_stop_and_outlasts_its_user(box, device):
    daemon, staying, leaving = box.serve(), box.worker(), box.worker(fresh=True)
    staying(lambda: hold("x", ml.get(ml.put("x", pattern(MiB), device=device).name, writable=True)))
    leaving(lambda: hold("y", ml.put("y", pattern(MiB, 2), device=device).view()))
    daemon.stop()
    assert staying(lambda: has_pattern(fill(held("x"), 1), 1))
    leaving.kill()
    daemon.start()
    assert box.worker()(lambda: has_pattern(ml.get("x"), 1) and has_pattern(ml.get("y"), 2))
    wait_until(lambda: not daemon.used("disk") and len(daemon.swap_files()) == 1)  # y's is clean.
    staying(drop)


def test_a_buffer_that_ends_with_its_creator_outlasts_a_stop_if_that_does(box, device):
    daemon, creator = box.serve(), box.worker(fresh=True)
    creator(lambda: ml.put("x", pattern(MiB), device=device, persistent=False) and None)
    daemon.stop()
    daemon.start()
    assert creator(lambda: has_pattern(ml.get("x")))
    creator.kill()
    wait_until(lambda: not daemon.stats()["bufferCount"] and not daemon.swap_files())


def test_stop_names_what_it_cannot_save_and_refuses_unless_forced(box):
    daemon, client = box.serve(gpu_capacity=0, swap_capacity="4MiB"), box.client()
    client.put("small", pattern(MiB))
    client.put("large", pattern(8 * MiB, 1))
    refused = box.cli("stop")
    assert refused.returncode == 1 and "--force" in refused.stderr
    assert "cannot save 'large'" in refused.stderr and "small" not in refused.stderr
    assert has_pattern(client.get("large"), 1) and box.cli("health").returncode == 0
    client.put("later", b"1")
    wait_until(lambda: not daemon.swap_files())

    client.close()
    forced = box.cli("stop", "--force")
    assert forced.returncode == 0 and "cannot save 'large'" in forced.stderr
    daemon.start()
    client = box.client()
    assert has_pattern(client.get("small")) and bytes(client.get("later")) == b"1"
    with pytest.raises(ml.DataLossError, match="'large' was lost"):
        client.get("large")


def test_by_default_a_stop_uses_as_much_of_the_disk_as_it_needs(box, need):
    need("root", os.geteuid() == 0)
    disk = box.folder / "disk"
    disk.mkdir()
    mount = f'mount -t tmpfs -o size=40m none {disk} && exec "$@"'
    shell = box.bare_worker(prefix=["unshare", "--mount", "sh", "-c", mount, "-"])
    beside = ["nsenter", f"--mount=/proc/{shell(os.getpid)}/ns/mnt"]
    daemon = box.serve(prefix=beside, swap_dir=disk, gpu_capacity=0)
    with box.client() as client:
        client.put("fits", pattern(30 * MiB))
        client.put("does not fit", pattern(30 * MiB))
        assert "cannot save" in box.cli("stop").stderr
        client.delete("does not fit")
    assert daemon.pool_stats("disk")["capacityBytes"] < 30 * MiB
    stop_by_command(box)
    daemon.start()
    assert has_pattern(box.client().get("fits"))


@pytest.fixture
def saving(box):
    """A daemon in the middle of a `memlease stop`, and what lets it finish."""
    daemon, brake = box.serve(gpu_capacity=0), box.folder / "brake"
    with daemon.altered(HELD_UP.format(str(brake))):
        daemon.restart(signal.SIGTERM)
    with box.client() as client:
        client.put("x", pattern(MiB))
    brake.touch()
    command = [*MEMLEASE, "stop"]
    with subprocess.Popen(command, env=box.env(), stderr=subprocess.PIPE, text=True) as stop:
        wait_until(lambda: daemon.stats()["stopping"])
        yield daemon, stop, brake.unlink
        stop.kill()


def test_a_stop_shows_its_progress_and_holds_puts_for_the_next_daemon(box, saving):
    (daemon, stop, finish), worker = saving, box.worker(env={"MEMLEASE_TIMEOUT": "60"})
    assert daemon.stats()["toSaveBytes"] == MiB
    wait_until(lambda: "saved 0 B of 1 MiB" in daemon.log)
    assert "stopping" in box.cli("health", "--timeout", "0").stderr
    worker.start(lambda: ml.put("late", pattern(MiB, 1)) and None)
    finish()
    assert stop.wait(TIMEOUT) == 0 and daemon.process.wait(TIMEOUT) == 0
    daemon.start()
    worker.result()
    assert has_pattern(box.client().get("x")) and has_pattern(box.client().get("late"), 1)


def test_ctrl_c_ends_the_command_while_the_daemon_is_still_saving(box, saving):
    daemon, stop, finish = saving
    stop.send_signal(signal.SIGINT)
    assert stop.wait(TIMEOUT) == 130
    finish()
    assert daemon.process.wait(TIMEOUT) == 0
    daemon.start()
    assert has_pattern(box.client().get("x"))


def test_a_daemon_that_starts_during_a_stop_waits_for_it(box, saving):
    daemon, _, finish = saving
    command = [*MEMLEASE, "serve", "--swap-dir", daemon.swap_dir]
    with subprocess.Popen(command, env=box.env(), stderr=subprocess.PIPE, text=True) as second:
        try:
            assert "waiting for the daemon that is stopping" in second.stderr.readline()
            finish()
            assert box.cli("health", "--timeout", "60").returncode == 0
            with ml.Client(daemon.address) as client:
                assert has_pattern(client.get("x"))
        finally:
            second.terminate()


@pytest.mark.parametrize("by_signal", [True, False])
def test_a_daemon_that_is_killed_while_it_saves_loses_nothing(box, saving, by_signal):
    daemon, stop, finish = saving
    if by_signal:
        daemon.process.terminate()
    psutil.Process(daemon.pid).kill()
    finish()
    assert daemon.process.wait(TIMEOUT) == 0
    assert by_signal or stop.wait(TIMEOUT) == 0
    daemon.start()
    assert has_pattern(box.client().get("x"))
