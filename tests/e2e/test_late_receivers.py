"""What was sent stays for as long as a process that could receive it lives, and no longer."""

import os
import pickle
import subprocess
import sys

import psutil
import pytest

import memlease as ml
from harness import TIMEOUT, MiB, wait_until
from harness.inside import drop, fill, has_pattern, held, hold, pattern
from memlease.v1.lease_pb2 import Receivers
from memlease.v1.memory_pb2 import LendBlockRequest
from memlease_server.core import model
from memlease_server.restart import receivers

pytestmark = pytest.mark.operations

# Each way of sending is a program of its own. Its senders exit, and it receives when it is told.
PROGRAM = """
import functools, multiprocessing, os, pickle, subprocess, sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Client, Listener

import memlease as ml


class Late:
    '''Comes first in a message, and keeps its receiver from unpickling the rest.'''

    def __reduce__(self):
        return wait, ()


def wait():
    print("waiting", flush=True)
    os.read(0, 1)


def result(*_):
    array = ml.zeros(1000, "uint8", "cpu_shared")
    buffer = ml.put(f"from {os.getpid()}", b"buffer", persistent=False)
    array[:] = 7
    return Late(), array, buffer


def pool(context):
    with context.Pool(1, maxtasksperchild=1) as workers:
        return workers.apply(result)


def executor(context):
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as workers:
        return workers.submit(result).result()


def send_result(send):
    send(result())


def pipe(context):
    ours, theirs = context.Pipe()
    sender = context.Process(target=send_result, args=[theirs.send])
    sender.start()
    theirs.close()
    sender.join()
    sender.close()
    return ours.recv()


def queue(context):
    results = context.Queue()
    context.Process(target=send_result, args=[results.put]).start()
    return results.get()


def shared_block():
    block = ml.alloc(1000, "cpu_shared")
    memoryview(block)[:] = b"\\7" * 1000
    return block


def loky(_):
    from joblib.externals.loky import ProcessPoolExecutor

    with ProcessPoolExecutor(1, timeout=0.1) as workers:
        return workers.submit(lambda: (Late(), shared_block(), result()[2])).result()


def orphan(_):
    '''The parent sends, with plain pickle, and exits.'''
    reader, writer = os.pipe()
    if os.fork():
        os.write(writer, pickle.dumps((Late(), shared_block(), None)))
        os._exit(0)
    return pickle.loads(os.read(reader, 10000))


def listener(_, address=None):
    with Listener(address) as listener:
        subprocess.run([sys.executable, __file__, "client", repr(listener.address)], stdout=2)
        connection = listener.accept()
        return connection.recv()


def tcp_listener(_):
    return listener(_, ("127.0.0.1", 0))


def standard_output(_):
    child = subprocess.Popen([sys.executable, __file__, "print"], stdout=subprocess.PIPE)
    child.wait()
    return pickle.loads(child.stdout.read())


if sys.argv[1] == "client":
    Client(eval(sys.argv[2])).send(result())
elif sys.argv[1] == "print":
    os.write(1, pickle.dumps((Late(), shared_block(), None)))
elif __name__ == "__main__":
    _, array, buffer = globals()[sys.argv[1]](multiprocessing.get_context(sys.argv[2]))
    assert bytes(array) == b"\\7" * 1000 and (not buffer or bytes(buffer.view()) == b"buffer")
    print("right")
"""
WAYS = [
    *(("pool", method) for method in ("fork", "spawn", "forkserver")),
    ("executor", "spawn"),
    ("pipe", "fork"),
    ("pipe", "forkserver"),
    ("queue", "spawn"),
    ("loky", "spawn"),
    *((way, "fork") for way in ("orphan", "listener", "tcp_listener", "standard_output")),
]


def buffer_count(box):
    return box.daemon.stats()["bufferCount"]


def outlast_the_grace(box):
    """Until the daemon has given up on a newer message, which nobody could receive."""
    before, sender = buffer_count(box), box.worker(fresh=True)
    message = sender(lambda: pickle.dumps(ml.alloc(MiB, "cpu_shared")))
    sender.kill()
    wait_until(lambda: buffer_count(box) <= before)
    with pytest.raises(ml.NotFoundError, match="is gone"):
        box.worker()(lambda: pickle.loads(message) and None)


def test_results_are_received_long_after_their_senders_exit_and_through_a_restart(box):
    daemon, script = box.serve(gpu_capacity=0), box.folder / "program.py"
    script.write_text(PROGRAM)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    programs = {}
    try:
        for way in WAYS:
            programs[way] = subprocess.Popen([sys.executable, script, *way], env=box.env(), **pipes)
            assert programs[way].stdout.readline() == "waiting\n", way
        wait_until(lambda: not daemon.stats()["leases"], "the senders to exit")
        daemon.restart()
        outlast_the_grace(box)
        said = {way: each.communicate("\n", TIMEOUT)[0] for way, each in programs.items()}
        assert said == dict.fromkeys(WAYS, "right\n")
    finally:
        for program in programs.values():
            for process in psutil.Process(program.pid).children() if program.poll() is None else ():
                process.kill()
            program.kill()
            program.communicate()


def test_what_is_left_in_a_pipe_goes_when_that_is_closed_though_the_program_lives(box):
    def start():
        import multiprocessing

        def send_both(send):
            send(fill(ml.empty(MiB, "uint8", "cpu_shared")))
            send(ml.put(f"from {os.getpid()}", pattern(MiB), persistent=False))

        context = multiprocessing.get_context("fork")
        queue, simple, (reader, writer) = (
            context.Queue(),
            context.SimpleQueue(),
            context.Pipe(False),
        )
        for send in queue.put, simple.put, writer.send:
            (child := context.Process(target=send_both, args=[send])).start()
            child.join()
        send_both(writer.send)  # By a sender that lives.
        ml.delete(f"from {os.getpid()}")
        hold("channels", (queue, simple, reader, writer))

    worker = box.worker(fresh=True)
    worker(start)
    assert buffer_count(box) == 8
    outlast_the_grace(box)
    assert buffer_count(box) == 8
    worker(drop)
    wait_until(lambda: buffer_count(box) == 0)
    wait_until(lambda: worker(ml.release_all) or box.used() == 0)


@pytest.mark.pytorch
def test_a_data_loader_that_is_left_early_leaks_no_batch(box):
    class Batches:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return ml.empty(MiB, "uint8", "cpu_shared", like="torch").fill_(index)

    def start():
        import torch

        hold("batches", iter(torch.utils.data.DataLoader(Batches(), None, num_workers=2)))
        return next(held("batches")).unique().tolist()

    worker = box.worker(fresh=True)
    assert worker(start) == [0]
    wait_until(lambda: buffer_count(box) == 4)  # Those that are fetched ahead.
    worker(drop)
    box.wait_for_used(0)


def test_joblib_passes_blocks_by_reference(box):
    def run():
        import joblib
        import numpy as np

        def work(block, seed):
            fill(np.asarray(block), seed)
            return ml.alloc(MiB, "cpu_shared")

        blocks = [ml.alloc(MiB, "cpu_shared") for _ in range(2)]
        replies = joblib.Parallel(2)(map(joblib.delayed(work), blocks, range(2)))
        joblib.externals.loky.get_reusable_executor().shutdown()
        assert all(has_pattern(np.asarray(block), seed) for seed, block in enumerate(blocks))
        return [reply.size for reply in replies]

    assert box.worker(env=box.env())(run) == [MiB] * 2


def test_a_sender_that_the_daemon_cannot_see_gets_the_long_grace():
    me, pipe = os.getpid(), Receivers(channels=["pipe:[1]"], piped=True)
    assert receivers.parse(pipe, me) == model.Receivers(("pipe:[1]",), piped=True)
    assert receivers.parse(pipe, 0) == model.Receivers(("pipe:[1]",), hidden=True)
    # From another PID namespace, whose numbers mean nothing here.
    assert receivers.parse(Receivers(pids=[me + 1, 1]), me) == model.Receivers(hidden=True)


@pytest.mark.parametrize(
    "wrong",
    [{"channels": ["x"] * 65}, {"channels": ["x" * 33]}, {"pids": [1] * 65}, {"pids": [-1]}],
)
def test_receivers_have_limits(box, wrong):
    session = box.client()._connector.session()
    with pytest.raises(ValueError, match="pid"):
        session.call("LendBlock", LendBlockRequest(hold_id=1, receivers=Receivers(**wrong)))
