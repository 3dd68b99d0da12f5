"""One suite for the three ways of synchronising: a page alone, an mm_server, and etcd."""

import asyncio
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import memlease as ml
from harness import TIMEOUT, scratch_directory, wait_until
from harness.groups import HOST, EtcdCluster, Job, failure_of, is_gone
from harness.inside import held, hold, in_child, pattern

ETCD = pytest.param("etcd", marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=["one node", "mm_server", ETCD])
def coordinator(request, need):
    if request.param == "etcd":
        need("etcd")
        with scratch_directory() as folder, EtcdCluster(folder) as etcd:
            yield etcd.start().coordinator
            wait_until(lambda: not etcd.keys(), "etcd to be empty")
    elif request.param == "mm_server":
        yield f"{HOST}:{ml.create_mm_server(HOST, 0)}"
    else:
        yield None


@pytest.fixture
def job(box, coordinator, monkeypatch):
    # On a busy machine, a coordinator's verdict can take more than its second.
    monkeypatch.setattr("memlease._internal.groups.member.BARRIER_GRACE", TIMEOUT)
    with Job(box, coordinator) as job:
        yield job


def barrier_there():
    held("group").barrier()


def test_barriers_and_payloads_take_turns_and_leave_nothing(job):
    def take_part(group):
        with group:
            for number in range(10):
                root = number % 4
                given = f"{number} from {root}".encode()
                assert group.broadcast(given if group.rank == root else None, root) == given
                group.barrier()
                gathered = group.all_gather(bytes([number]) * group.rank)
                assert gathered == [bytes([number]) * rank for rank in range(4)]
        return group.generation

    assert job.run(job.ranks(4), take_part) == [30] * 4
    wait_until(lambda: not list(job.box.folder.glob("node*/groups/*")), "the pages to go")
    relays = [each for each in psutil.Process().children() if not is_gone(each)]
    wait_until(
        lambda: all(is_gone(r) or "memlease_server.relay" not in r.cmdline() for r in relays)
    )


def test_the_largest_payloads_exceed_one_message(job):
    groups = [job.rank(rank, 40, job.node(rank % 2 * 2)) for rank in range(40)]
    expected = [pattern(64 << 10, rank).tobytes() for rank in range(40)]
    assert all(job.run(groups, lambda g: g.all_gather(pattern(64 << 10, g.rank)) == expected))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("rounds", [100, pytest.param(10_000, marks=pytest.mark.slow)])
def test_nobody_leaves_a_round_before_the_last_has_entered(job, rounds):
    rounds = rounds if job.coordinator else 10_000
    file = job.box.folder / "entered"
    file.write_bytes(bytes(3 * 8))

    def take_part():
        group, entered = held("group"), np.memmap(file, np.int64, "r+")
        chance = random.Random(group.rank)
        for number in range(1, rounds + 1):
            if chance.random() < 0.1:  # To shuffle the arrivals.
                time.sleep(chance.random() / 2000)
            entered[group.rank] = number
            group.barrier()
            assert min(entered.tolist()) >= number
        return group.generation

    workers = [job.worker(rank, 3) for rank in range(3)]
    for worker in workers:
        worker.start(take_part)
    while not workers[0].done:  # Each round that ends renews the timeout.
        seen = file.read_bytes()
        wait_until(lambda seen=seen: workers[0].done or file.read_bytes() != seen)
        time.sleep(0.05)
    assert [worker.result() for worker in workers] == [rounds] * 3


def test_a_stall_is_seen_and_then_named_to_all_and_a_new_group_works(job):
    groups = job.ranks(4)
    job.run(groups)
    waiters = job.start([groups[0], groups[2]])
    wait_until(lambda: job.seen_from(0).waiting_ranks == job.seen_from(2).waiting_ranks == [0, 2])
    seen = job.seen_from(0)
    assert (seen.generation, seen.missing_ranks, seen.waited_seconds > 0) == (1, [1, 3], True)

    error = failure_of(waiters + job.start([groups[1]], lambda group: group.barrier(0.05)))
    assert error.missing_ranks == [3] and "rank 1 gave up on round 1" in str(error)
    assert str(failure_of(job.start(groups))) == str(error)  # For good, and for the latecomer too.
    assert job.run(job.ranks(4), lambda group: group.broadcast(b"again")) == [b"again"] * 4


def test_a_short_timeout_does_not_blame_a_rank_that_has_just_come(job):
    groups = job.ranks(4)
    waiters = job.start(groups[2:3])
    job.until_waiting(2)
    waiters += job.start(groups[:1], lambda group: group.barrier(0))
    assert failure_of(waiters).missing_ranks == [1, 3]


ENDS = {
    "is killed": lambda worker: worker.kill(),
    "exits": lambda worker: worker.exit(),
    "closes": lambda worker: worker(lambda: held("group").close()),
}


@pytest.mark.parametrize("end", ENDS)
def test_a_rank_that_ends_is_named_to_all_and_the_survivors_go_on(job, end):
    groups, victim = job.ranks(4, only=[0, 1, 2]), job.worker(3, 4)
    waiters = job.start(groups)
    job.until_waiting(0, 1, 2)
    ENDS[end](victim)
    assert failure_of(waiters).missing_ranks == [3]
    if end == "is killed":
        assert job.run(job.ranks(3), lambda group: group.all_gather(b"x")) == [[b"x"] * 3] * 3


def test_ctrl_c_ends_a_wait_and_breaks_the_group(job):
    first, victim = job.rank(0, 3), job.worker(2, 3).start(barrier_there)
    waiters = job.start([first])
    job.until_waiting(0, 2)
    victim.process.send_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        victim.result()
    error = failure_of(waiters)
    assert error.missing_ranks == [2] and "KeyboardInterrupt" in str(error)


def test_a_newcomer_with_a_taken_rank_or_a_wrong_size_fails_alone(job):
    groups = job.ranks(3, only=[0, 1])
    waiters = job.start(groups)
    job.until_waiting(0, 1)
    for node in {job.node(0), job.node(2)}:
        with pytest.raises(ml.AlreadyExistsError, match="rank 1"):
            job.rank(1, 3, node)
    with pytest.raises(ml.BarrierError, match="has 3 ranks, not 4"):
        job.rank(2, 4)
    with pytest.raises(ml.AlreadyExistsError, match="in a call already"):
        groups[0].barrier()
    assert not any(waiter.done() for waiter in waiters)
    job.rank(2, 3).barrier(TIMEOUT)
    assert [waiter.result(TIMEOUT) for waiter in waiters] == [None, None]


def test_a_rank_that_makes_another_call_is_named(job):
    groups = job.ranks(3)
    waiters = job.start(groups[:2])
    wait_until(lambda: job.seen_from(0).waiting_ranks == [0, 1])
    error = failure_of(waiters + job.start(groups[2:], lambda group: group.all_gather(b"")))
    assert "barrier()" in str(error) and "all_gather()" in str(error)
    assert error.missing_ranks in ([2], [0, 1])  # Whichever node was heard second.


def test_forked_children_neither_disturb_a_group_nor_hide_a_death(job):
    def refused():
        with pytest.raises(ml.Error, match="the parent's"):
            held("group").barrier()
        held("group").close()
        return True

    def fork_during_a_round():
        hold("waiter", ThreadPoolExecutor(1).submit(barrier_there))
        return [in_child(refused) for _ in range(3)]

    def leave_a_child():
        if not (child := os.fork()):
            signal.alarm(2 * TIMEOUT)
            signal.pause()
        return child

    groups, parent = job.ranks(3, only=[0, 1]), job.worker(2, 3)
    assert parent(fork_during_a_round) == [0] * 3
    job.run(groups)
    parent(lambda: held("waiter").result())
    child = parent(leave_a_child)
    parent.kill()
    assert failure_of(job.start(groups)).missing_ranks == [2]
    os.kill(child, signal.SIGKILL)


async def test_awaiting_and_cancelling(job):
    groups = job.ranks(3)
    await asyncio.gather(*map(ml.aio.barrier, groups))
    assert await asyncio.gather(*(ml.aio.broadcast(g, b"id", 2) for g in groups)) == [b"id"] * 3
    assert await asyncio.gather(*(ml.aio.all_gather(g, b"") for g in groups)) == [[b""] * 3] * 3

    first, last = (asyncio.create_task(ml.aio.barrier(groups[rank])) for rank in (0, 2))
    await asyncio.to_thread(job.until_waiting, 0, 2)
    last.cancel()
    with pytest.raises(ml.BarrierError, match="rank 2 was interrupted"):
        await first
