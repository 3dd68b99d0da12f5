"""A signal handler's exception comes out of a group's calls as it is, wherever it is raised."""

import itertools
import signal
import socket
import sys

import pytest

import memlease as ml
import memlease_common
from harness import TIMEOUT
from harness.groups import HOST, free_ports


class Alarm(TimeoutError):
    pass


def until_the_alarm(call):
    def ring(*_):
        raise Alarm

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    with pytest.raises(Alarm):
        call()


@pytest.mark.parametrize("server", ["absent", "silent", "waiting"])
def test_an_alarm_ends_group_barrier(box, server):
    with socket.create_server((HOST, 0)) as silent:
        port = {
            "absent": lambda: free_ports(1)[0],
            "silent": lambda: silent.getsockname()[1],
            "waiting": lambda: ml.create_mm_server(HOST, 0),
        }[server]()
        box.bare_worker()(
            until_the_alarm, lambda: ml.group_barrier(HOST, port, 2, 0, timeout=TIMEOUT)
        )


@pytest.mark.parametrize("coordinator", [False, True])
def test_an_alarm_ends_a_groups_wait(box, coordinator):
    late = f"{HOST}:{free_ports(1)[0]}" if coordinator else None
    box.bare_worker({"MEMLEASE_ADDRESS": str(box.folder)})(
        until_the_alarm, lambda: ml.Group("g", 2, 0, coordinator=late).barrier(TIMEOUT)
    )


def raise_at_each_line(work):
    """Runs `work` once for each line of ours that it reaches, with an alarm at that line."""
    packages, done, rang = (*ml.__path__, *memlease_common.__path__), set(), []

    def trace(frame, event, _):
        code = frame.f_code
        # Python itself drops what a finaliser raises.
        callers = itertools.takewhile(bool, itertools.accumulate(range(9), back, initial=frame))
        if not code.co_filename.startswith(packages) or any(map(is_finaliser, callers)):
            return None
        if event == "line" and (place := (code.co_filename, frame.f_lineno)) not in done:
            done.add(place)
            rang.append(place)
            raise Alarm
        return trace

    def back(frame, _):
        return frame and frame.f_back

    def is_finaliser(frame):
        return frame.f_code.co_name == "__del__" or frame.f_code.co_filename.endswith("weakref.py")

    while True:
        rang.clear()
        sys.settrace(trace)
        try:
            work()
        except Alarm:
            continue
        finally:
            sys.settrace(None)
        assert not rang, f"the alarm at {rang} was swallowed"
        return len(done)


def test_no_line_of_a_group_swallows_an_alarm(box):
    def use(names=itertools.count()):  # noqa: B008
        group = ml.Group(f"g{next(names)}", 1, 0)
        group.all_gather(b"")
        group.close()

    worker = box.bare_worker({"MEMLEASE_ADDRESS": str(box.folder)})
    worker(use)  # For its imports.
    assert worker(raise_at_each_line, use) > 100


def test_no_line_of_group_barrier_swallows_an_alarm(box):
    def fail():
        with pytest.raises(ml.BarrierError):
            ml.group_barrier(HOST, port, 2, 0, timeout=0)

    port, worker = ml.create_mm_server(HOST, 0), box.bare_worker()
    worker(fail)  # For its imports.
    assert worker(raise_at_each_line, fail) > 100
