"""`create_mm_server` and `group_barrier`."""

import asyncio
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import memlease as ml
from harness import wait_until
from harness.groups import free_ports
from harness.inside import held, hold, in_child
from memlease.v1.stats_pb2 import GetStatsRequest
from memlease_common.transport.grpc_channel import TcpChannel

HOST = "127.0.0.1"


@pytest.fixture(scope="module")
def port():
    return ml.create_mm_server(HOST, 0)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def stats_at(port):
    return TcpChannel(f"{HOST}:{port}").call("GetStats", GetStatsRequest(), timeout=30)


def until_waiting(port, *ranks):
    def are_waiting():
        return [each for each in stats_at(port).groups if set(ranks) <= set(each.waiting_ranks)]

    return wait_until(are_waiting)[0]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("rounds", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_nobody_leaves_a_round_before_the_last_has_entered(port, threads, rounds):
    entered = [0] * 4

    def take_part(rank):
        chance = random.Random(rank)
        for number in range(1, rounds + 1):
            time.sleep(chance.choice([0, 0, 0.001]))  # To shuffle the arrivals.
            entered[rank] = number
            ml.group_barrier(HOST, port, 4, rank, timeout=30)
            assert min(entered) >= number

    assert list(threads.map(take_part, range(4))) == [None] * 4


def test_a_timeout_names_the_missing_ranks_to_all_and_the_next_round_works(port, threads):
    patient = threads.submit(ml.group_barrier, HOST, port, 4, 0)
    seen = until_waiting(port)
    assert (seen.size, seen.waiting_ranks, seen.missing_ranks) == (4, [0], [1, 2, 3])
    with pytest.raises(ml.BarrierError, match="rank 2 gave up") as caught:
        ml.group_barrier(HOST, port, 4, 2, timeout=0.1)
    assert caught.value.missing_ranks == patient.exception(30).missing_ranks == [1, 3]
    assert list(threads.map(lambda r: ml.group_barrier(HOST, port, 2, r), range(2))) == [None] * 2


def test_a_wrong_size_or_a_taken_rank_fails_the_newcomer_alone(port, threads):
    first = threads.submit(ml.group_barrier, HOST, port, 2, 0)
    until_waiting(port)
    with pytest.raises(ml.AlreadyExistsError):
        ml.group_barrier(HOST, port, 2, 0)
    with pytest.raises(ml.BarrierError, match="same size"):
        ml.group_barrier(HOST, port, 3, 1)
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


def test_a_server_that_is_stopped_fails_its_waiters_and_its_successor_is_found(box, threads):
    def meet(timeout):
        return [threads.submit(ml.group_barrier, HOST, port, 2, r, timeout=timeout) for r in (0, 1)]

    host = box.bare_worker()
    port = host(ml.create_mm_server, HOST, 0)
    (server,) = psutil.Process(host.pid).children()
    assert [waiter.result() for waiter in meet(30)] == [None, None]
    server.suspend()
    wait_until(lambda: server.status() == psutil.STATUS_STOPPED)
    assert [waiter.exception(30).missing_ranks for waiter in meet(0)] == [[1], [0]]
    for _ in range(2):  # The second time, the ranks have streams to the one that has died.
        server.kill()
        wait_until(lambda server=server: not server.is_running())
        host(ml.create_mm_server, HOST, port)
        (server,) = psutil.Process(host.pid).children()
        assert [waiter.result() for waiter in meet(30)] == [None, None]


def test_a_forked_child_can_meet_its_parent_and_does_not_hide_its_death(box, port, threads):
    def start(size):
        hold("waiter", ThreadPoolExecutor(1).submit(ml.group_barrier, HOST, port, size, 0))

    def leave_a_child():
        if not (child := os.fork()):
            signal.alarm(60)
            signal.pause()
        return child

    parent = box.bare_worker()
    parent(start, 2)
    until_waiting(port, 0)
    assert parent(in_child, lambda: ml.group_barrier(HOST, port, 2, 1) is None) == 0
    parent(lambda: held("waiter").result())
    parent(start, 3)
    waiter = threads.submit(ml.group_barrier, HOST, port, 3, 1)
    until_waiting(port, 0, 1)
    child = parent(leave_a_child)
    parent.kill()
    assert waiter.exception(5).missing_ranks == [0, 2]  # Sooner than a ping would tell.
    os.kill(child, signal.SIGKILL)


async def test_a_cancelled_waiter_is_named(port):
    first, second = (asyncio.create_task(ml.aio.group_barrier(HOST, port, 3, r)) for r in (0, 1))
    await asyncio.to_thread(until_waiting, port, 0, 1)
    second.cancel()
    with pytest.raises(ml.BarrierError, match="rank 1 went away"):
        await first


def test_grpcurl_takes_part(port, need):
    need("grpcurl")
    request = json.dumps({"size": 2, "rank": 1})
    command = ["grpcurl", "-plaintext", "-d", request, f"{HOST}:{port}"]
    with subprocess.Popen(
        [*command, "memlease.v1.BarrierService/Wait"], stdout=subprocess.PIPE
    ) as shell:
        ml.group_barrier(HOST, port, 2, 0, timeout=30)
        assert int(json.load(shell.stdout)["generation"]) > 0


def test_the_largest_barrier_lists_a_thousand_missing_ranks(port):
    with pytest.raises(ml.BarrierError, match="65535 of 65536") as caught:
        ml.group_barrier(HOST, port, 65_536, 0, timeout=0)
    assert caught.value.missing_ranks == list(range(1, 1001))


def test_a_port_that_speaks_something_else_is_explained(threads):
    with socket.create_server((HOST, 0)) as listener:
        waiter = threads.submit(ml.group_barrier, *listener.getsockname(), 2, 0, timeout=0)
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            assert "not gRPC" in str(waiter.exception(30))


def test_a_name_server_that_hangs_does_not_put_off_the_deadline(monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: over.wait() and [])
    try:
        with pytest.raises(ml.BarrierError, match="timed out"):
            ml.group_barrier("localhost", 1, 2, 0, timeout=0)
    finally:
        over.set()


@pytest.fixture
def nginx(box, need):
    """Gives the port of an nginx with its default limits, in front of the given port."""

    def start(upstream):
        (port,) = free_ports(1)
        kinds = "client_body", "fastcgi", "proxy", "scgi", "uwsgi"
        (box.folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events {} http { access_log off; "
            + "".join(f"{kind}_temp_path temp; " for kind in kinds)
            + f"server {{ listen {HOST}:{port} http2; "
            + f"location / {{ grpc_pass {HOST}:{upstream}; }} }} }}"
        )
        command = ["nginx", "-e", "stderr", "-p", box.folder, "-c", "nginx.conf"]
        stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        return port

    need("nginx")
    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_rounds_go_on_behind_nginx_past_its_limit_on_a_request_body(port, nginx, threads):
    def take_part(rank):
        for _ in range(60_000):  # Rank 1 sends 20 bytes a round, and the limit is 1 MiB.
            ml.group_barrier(HOST, proxy, 2, rank, timeout=30)

    proxy = nginx(port)
    assert list(threads.map(take_part, range(2))) == [None, None]
    with pytest.raises(ml.BarrierError, match="rank 0 gave up") as caught:
        ml.group_barrier(HOST, proxy, 2, 0, timeout=0)
    assert caught.value.missing_ranks == [1]


@pytest.mark.slow
def test_a_proxy_with_no_server_behind_it_is_explained(nginx):
    with pytest.raises(ml.BarrierError, match="HTTP status 502"):
        ml.group_barrier(HOST, nginx(*free_ports(1)), 2, 0, timeout=30)


def test_bad_arguments_and_a_taken_port(port):
    with pytest.raises(ml.Error, match="cannot listen"):
        ml.create_mm_server(HOST, port)
    for arguments in [(HOST, port, 2, 2), (HOST, port, 0, 0), (HOST, 0, 2, 0), ("a:1", port, 2, 0)]:
        with pytest.raises(ValueError):
            ml.group_barrier(*arguments)
    assert ml.group_barrier(HOST, port, 1, 0) is None
