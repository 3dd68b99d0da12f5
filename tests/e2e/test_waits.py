"""Every wait ends: at its deadline, at `close`, or at a signal, wherever it is queued."""

import gc
import math
import signal
import subprocess
import sys
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import memlease as ml
from harness import TIMEOUT, MiB, wait_until
from harness.inside import drop, has_pattern, held, hold, pattern
from memlease_common.tasks import Task

# So that a wait which only its own deadline can end outlasts the test.
PATIENT = {"MEMLEASE_TIMEOUT": "1000"}

WAITS = {
    "get": lambda client, timeout: client.get("absent", timeout=timeout),
    "alloc": lambda client, timeout: client.alloc(100 * MiB, "cpu", timeout=timeout),
    "swap in": lambda client, timeout: client.get("swapped", timeout=timeout),
    "create": lambda client, timeout: client.get_or_create("claimed", bytes, timeout=timeout),
}


@pytest.fixture
def crowded(box):
    """A daemon at which each of WAITS has to wait, and the worker that is in their way."""
    box.serve(gpu_capacity=0)
    hog, claimant = box.worker(), box.worker(fresh=True)
    hog(lambda: ml.put("swapped", pattern(40 * MiB)).swap_out() and None)
    hog(lambda: hold("most", ml.alloc(100 * MiB, "cpu")))
    begun = box.folder / "begun"
    claimant.start(lambda: ml.get_or_create("claimed", lambda: begun.touch() or signal.pause()))
    wait_until(begun.exists)
    return hog


def once_asked(box, start):
    """Returns when the daemon has had a request from what `start` starts."""
    before = box.daemon.stats()["requestCount"]
    started = start()
    wait_until(lambda: box.daemon.stats()["requestCount"] > before)
    return started


@pytest.mark.parametrize("with_view", [False, True])
def test_close_ends_the_waits_of_other_threads(box, crowded, transport, with_view):
    for wait in WAITS.values():
        client = box.client()
        client.put("mine", b"1", replace=True)
        view = client.get("mine") if with_view else b"1"
        with ThreadPoolExecutor() as threads:
            waiting = once_asked(box, lambda: threads.submit(wait, client, 2 * TIMEOUT))  # noqa: B023
            client.close()
            assert isinstance(waiting.exception(TIMEOUT), ml.Error)
        assert bytes(view) == b"1"


def test_close_ends_a_groups_wait(box):
    def run():
        def is_waiting():
            stacks = map(traceback.walk_stack, sys._current_frames().values())
            return any(frame.f_code is group.barrier.__code__ for s in stacks for frame, _ in s)

        group = ml.Group("closed", 2, 0)
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(group.barrier, math.inf)
            wait_until(is_waiting)
            group.close()
            return waiting.exception()

    assert isinstance(box.worker(env={"MEMLEASE_ADDRESS": str(box.folder)})(run), ml.Error)


@pytest.mark.parametrize("away", [lambda d: d.pause(), lambda d: d.stop(signal.SIGKILL)])
def test_a_deadline_holds_while_the_daemon_is_stopped_or_dead(box, crowded, transport, away):
    def run():
        with ThreadPoolExecutor() as threads:
            calls = [threads.submit(wait, ml, 0.1) for wait in WAITS.values()]
        return [call.exception() for call in calls]

    worker = box.worker(env=PATIENT)
    away(box.daemon)
    errors = worker(run)
    box.daemon.stop(signal.SIGKILL)
    assert all(isinstance(error, ml.DaemonUnavailableError) for error in errors), errors


def test_an_alarms_exception_comes_out_of_every_wait(box, crowded, transport):
    class Alarm(TimeoutError):
        pass

    def ring(*_):
        raise Alarm

    def run():
        signal.signal(signal.SIGALRM, ring)
        for wait in WAITS.values():
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            with pytest.raises(Alarm):
                wait(ml, math.inf)
        return ml.put("after", b"1").size

    assert box.worker(fresh=True)(run) == 1


def test_a_get_does_not_wait_behind_another_process(box, crowded, transport):
    patient, hasty = box.worker(), box.worker()
    once_asked(box, lambda: patient.start(lambda: has_pattern(ml.get("swapped", timeout=math.inf))))
    with pytest.raises(ml.OutOfMemoryError):
        hasty(lambda: ml.get("swapped", timeout=0))
    crowded(drop)
    assert patient.result()


def test_a_waiting_get_takes_the_replacement(box, crowded, transport):
    waiter = box.worker()
    once_asked(box, lambda: waiter.start(lambda: bytes(ml.get("swapped", timeout=math.inf))))
    box.client().put("swapped", b"small", replace=True)
    assert waiter.result() == b"small"


def test_all_that_was_accepted_can_be_read_when_the_device_and_the_swap_are_full(box, device):
    small = {"cpu_capacity": "16MiB", "gpu_capacity": "16MiB", "pinned_capacity": "4MiB"}
    box.serve(swap_capacity="16MiB", **small)

    def run():
        count = 0
        with pytest.raises(ml.OutOfMemoryError):
            while True:
                ml.put(str(count), pattern(4 * MiB, count), device=device)
                count += 1
        return [has_pattern(ml.get(str(seed)), seed) for seed in 2 * [*range(count)]]

    read = box.worker()(run)
    assert all(read) and len(read) >= 2 * 7


GEVENT = """
from gevent import monkey; monkey.patch_all()
import gevent, sys
import memlease as ml

client = ml.connect(transport=sys.argv[1])
late = gevent.spawn(lambda: bytes(ml.get("x", timeout=60)))
gevent.sleep(0)
ml.put("x", b"1")
ml.zeros(8 << 20, "uint8", "cpu")
with gevent.Timeout(0.1, False):
    ml.get("absent", timeout=1000)
port = ml.create_mm_server("127.0.0.1", 0)
ranks = [gevent.spawn(ml.group_barrier, "127.0.0.1", port, 2, rank) for rank in (0, 1)]
for coordinator in None, f"127.0.0.1:{port}":
    groups = [ml.Group(str(coordinator), 2, rank, coordinator=coordinator) for rank in (0, 1)]
    ranks += [gevent.spawn(group.barrier, 20) for group in groups]
gevent.joinall(ranks, raise_error=True)
print(late.get())
"""


def test_under_gevent_a_wait_lets_other_greenlets_run(box, transport):
    command = [sys.executable, "-c", GEVENT, transport]
    done = subprocess.run(command, env=box.env(), capture_output=True, text=True, timeout=90)
    assert (done.stdout, done.stderr) == ("b'1'\n", "")


@pytest.mark.parametrize("faulthandler", [False, True])
def test_touching_a_sleeping_region_names_it_before_the_process_dies(box, capfd, faulthandler):
    def prepare():
        with (region := ml.region("model", "cpu")):
            hold("weights", ml.zeros(MiB, "uint8", "cpu"))
        region.sleep()
        region.wake()
        assert held("weights").sum() == 0
        region.sleep()

    env = {"PYTHONFAULTHANDLER": "1" * faulthandler}
    worker = box.worker(env=env, prefix=["prlimit", "--core=0"])
    worker(prepare)
    worker.start(lambda: held("weights").sum())
    assert worker.process.wait(TIMEOUT) == -signal.SIGSEGV
    said = capfd.readouterr().err
    assert said.count("region 'model' was touched while it is asleep") == 1 and "wake()" in said
    assert ("Fatal Python error" in said) == faulthandler


def test_a_finished_wait_does_not_keep_its_task_alive(box, transport):
    """A task's result may be a copy in a tier, which is freed only when the task is."""
    client = box.client()

    def wait():
        with pytest.raises(ml.NotFoundError):
            client.get("absent", timeout=0.3)

    task = Task(wait)
    task.start()
    task.result()
    remaining = weakref.ref(task)
    del task
    wait_until(lambda: (gc.collect(), remaining())[1] is None)
