"""`create_mm_server` and `group_barrier`."""

import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import memlease as ml
from harness import wait_until
from harness.inside import in_child
from memlease.transport.rpc import Channel
from memlease.v1.barrier_pb2 import WaitRequest

HOST = "127.0.0.1"


@pytest.fixture(scope="module")
def port():
    return ml.create_mm_server(HOST, 0)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def until_waiting(port):
    """Until a round is open. A probe of size 1 is over at once if there is none."""
    channel = Channel(f"{HOST}:{port}", port, None)

    def is_open():
        try:
            channel.call("Wait", WaitRequest(size=1))
        except ml.BarrierError as error:
            return "same size" in str(error)
        return False

    wait_until(is_open)


def test_nobody_leaves_a_round_before_the_last_has_entered(port, threads):
    entered = [0] * 4

    def take_part(rank):
        chance = random.Random(rank)
        for number in range(1, 201):
            time.sleep(chance.choice([0, 0, 0.001]))  # To shuffle the arrivals.
            entered[rank] = number
            ml.group_barrier(HOST, port, 4, rank, timeout=30)
            assert min(entered) >= number

    assert list(threads.map(take_part, range(4))) == [None] * 4


def test_a_timeout_names_the_missing_ranks_to_all_and_the_next_round_works(port, threads):
    patient = threads.submit(ml.group_barrier, HOST, port, 4, 0)
    until_waiting(port)
    with pytest.raises(ml.BarrierError, match="rank 2 gave up") as caught:
        ml.group_barrier(HOST, port, 4, 2, timeout=0.1)
    assert caught.value.missing_ranks == patient.exception(30).missing_ranks == [1, 3]
    assert list(threads.map(lambda r: ml.group_barrier(HOST, port, 2, r), range(2))) == [None] * 2


def test_a_wrong_size_or_a_taken_rank_fails_the_newcomer_alone(port, threads):
    first = threads.submit(ml.group_barrier, HOST, port, 2, 0)
    until_waiting(port)
    with pytest.raises(ml.AlreadyExistsError):
        ml.group_barrier(HOST, port, 2, 0)
    ml.group_barrier(HOST, port, 2, 1)
    assert first.result(30) is None


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_waiter_that_goes_away_is_named(box, port, threads, number):
    victim = box.bare_worker().start(ml.group_barrier, HOST, port, 3, 1)
    until_waiting(port)
    twins = [threads.submit(ml.group_barrier, HOST, port, 3, 0) for _ in range(2)]
    refused = wait_until(lambda: [twin for twin in twins if twin.done()])
    victim.process.send_signal(number)
    (waiter,) = set(twins) - set(refused)
    assert "rank 1 went away" in str(waiter.exception(30))
    assert waiter.exception().missing_ranks == [1, 2]


def test_waiters_may_come_before_the_server(box, threads):
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    with pytest.raises(ml.BarrierError, match="no memlease server answers"):
        ml.group_barrier(HOST, port, 2, 0, timeout=0)
    waiters = [threads.submit(ml.group_barrier, HOST, port, 2, r, timeout=30) for r in range(2)]
    assert box.bare_worker()(ml.create_mm_server, HOST, port) == port
    assert [waiter.result() for waiter in waiters] == [None, None]


def test_the_server_outlives_its_caller_until_its_waiters_are_answered(box, threads):
    host = box.bare_worker()
    port = host(ml.create_mm_server, HOST, 0)
    (server,) = psutil.Process(host.pid).children()
    waiter = threads.submit(ml.group_barrier, HOST, port, 2, 0)
    until_waiting(port)
    assert host.exit() == 0
    with pytest.raises(psutil.TimeoutExpired):
        server.wait(0.5)
    ml.group_barrier(HOST, port, 2, 1)
    assert waiter.result(30) is None
    wait_until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)


def test_a_server_that_dies_fails_its_waiters(box, threads):
    host = box.bare_worker()
    port = host(ml.create_mm_server, HOST, 0)
    waiter = threads.submit(ml.group_barrier, HOST, port, 2, 0)
    until_waiting(port)
    psutil.Process(host.pid).children()[0].kill()
    assert isinstance(waiter.exception(30), ml.BarrierError)


def test_a_child_forked_after_grpc_was_used_gets_a_clear_error(box, port):
    def refused():
        with pytest.raises(ml.Error, match="spawn"):
            ml.group_barrier(HOST, port, 2, 0)
        return True

    def run():
        with pytest.raises(ml.BarrierError):
            ml.group_barrier(HOST, port, 2, 0, timeout=0)
        return in_child(refused)

    assert box.bare_worker()(run) == 0


def test_bad_arguments_and_a_taken_port(port):
    with pytest.raises(ml.Error, match="cannot listen"):
        ml.create_mm_server(HOST, port)
    for arguments in [(HOST, port, 2, 2), (HOST, port, 0, 0), (HOST, 0, 2, 0), ("a:1", port, 2, 0)]:
        with pytest.raises(ValueError):
            ml.group_barrier(*arguments)
    assert ml.group_barrier(HOST, port, 1, 0) is None
