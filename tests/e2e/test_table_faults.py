"""A table's clients are stopped, killed and hostile, and its daemon is killed."""

import contextlib
import ctypes
import itertools
import os
import random
import signal
import time
import traceback

import numpy as np
import pytest

import memlease as ml
from harness import wait_until
from harness.tables import map_table, open_table, stamp_of, stamped, sweep
from memlease._internal import default
from memlease._internal.buffers.values import layout_of_array
from memlease_common.wire import list_all

pytestmark = pytest.mark.operations

SIZE = 256
PTRACE_TRACEME, PTRACE_SINGLESTEP, PTRACE_DETACH = 0, 9, 17
VICTIM = -1  # The stamp of what the victim puts.


def ptrace(request, pid):
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.ptrace(request, pid, None, None) == 0, os.strerror(ctypes.get_errno())


def fork_and_trace(operation):
    """Gives the pid of a child that has stopped just before it runs the operation in the table."""
    if pid := os.fork():
        assert os.WIFSTOPPED(os.waitpid(pid, 0)[1])
        return pid
    try:
        open_table(size=SIZE)
        table, value = default.connected().session().table.client, stamped(VICTIM, SIZE)
        layout = layout_of_array(value.dtype, value.shape)
        wait_until(lambda: table.get("name") is not None or (ml.get("name") is None))
        run = {
            "put": lambda: table.put("name", layout, value, True, True),
            "put a new name": lambda: table.put("new", layout, value, True, False),
            "get": lambda: table.get("name"),
            "delete": lambda: table.remove("name"),
        }[operation]
        ptrace(PTRACE_TRACEME, 0)
        signal.raise_signal(signal.SIGUSR1)
        result = run()
        signal.raise_signal(signal.SIGUSR1)
        os._exit(isinstance(result, np.ndarray) and stamp_of(result) % 3 != 1)  # Another name's.
    finally:
        os._exit(1)


def step(pid, count):
    """Runs up to `count` instructions, and gives how many it ran before the operation ended."""
    for done in range(count):
        ptrace(PTRACE_SINGLESTEP, pid)
        if os.WSTOPSIG(os.waitpid(pid, 0)[1]) == signal.SIGUSR1:
            return done
    return count


def resume(pid):
    step(pid, 10**6)
    ptrace(PTRACE_DETACH, pid)
    return os.waitpid(pid, 0)[1]


@pytest.mark.parametrize("operation", ["put", "put a new name", "get", "delete"])
def test_a_client_that_stops_at_any_instruction_blocks_nobody_and_corrupts_nothing(box, operation):
    box.serve()
    client, tracer, chance = box.client(), box.bare_worker(env=box.env()), random.Random(0)
    open_table(client, SIZE)
    numbers, kept = itertools.count(1), []

    def carry_on():
        """Uses the same names and slots, and keeps views that must never change."""
        for name in "name", "new", "other":
            with contextlib.suppress(ml.NotFoundError):
                stamp_of(client.get(name))
            client.put(name, stamped(number := next(numbers), SIZE), replace=True)
            kept.append((client.get(name), number))
            sweep(client)
        client.delete("new")
        assert all(stamp_of(view) == number for view, number in kept)
        del kept[:-8]

    def start():
        carry_on()
        return tracer(fork_and_trace, operation)

    pid = start()
    length = tracer(step, pid, 10**6)
    assert 500 < length < 10**6
    tracer(lambda: os.kill(pid, signal.SIGKILL) or os.waitpid(pid, 0))
    for trial in range(40):
        pid, count = start(), chance.randrange(length)
        try:
            ended = tracer(step, pid, count) < count
            carry_on()
            if trial % 2 and not ended:
                assert tracer(resume, pid) == 0
                pid = None
        finally:
            if pid:
                tracer(lambda pid=pid: os.kill(pid, signal.SIGKILL) or os.waitpid(pid, 0))


def count_up(name, progress, seed):
    """Publishes rising numbers by every path, and notes each after `put` has returned."""
    chance, acknowledged = random.Random(seed), np.memmap(progress, "int64", "r+")
    for number in itertools.count(acknowledged[0] + 1):
        size = chance.choice([64, 64, 64, 64, 4096, 100_000, 2_000_000][: 7 - (number % 50 > 0)])
        ml.put(name, stamped(number, size), replace=True)
        acknowledged[0] = number
        ml.put(scratch := f"{name} {os.getpid()} {number}", b"x", persistent=False)
        assert stamp_of(ml.get(name, writable=number % 97 == 0)) == number
        ml.delete(scratch)


def test_what_a_put_returned_for_survives_seeded_kills_of_clients_and_of_the_daemon(box):
    daemon, chance = box.serve(supervise=True), random.Random(0)
    parent, reader = box.bare_worker(env=box.env()), box.client()
    files = {name: box.folder / name for name in "ab"}
    for file in files.values():
        file.write_bytes(bytes(8))
    progress = {name: np.memmap(file, "int64", "r") for name, file in files.items()}

    def start(name, file, seed):
        if pid := os.fork():
            return pid
        try:
            count_up(name, file, seed)
        finally:
            traceback.print_exc()
            os._exit(1)

    def wait_for_progress(name, steps):
        goal, seen = progress[name][0] + steps, 0
        deadline = time.monotonic() + 60
        while progress[name][0] < goal:
            assert time.monotonic() < deadline, f"{name} is blocked"
            if acknowledged := progress[name][0]:
                before, seen = seen, stamp_of(reader.get(name))
                assert seen >= max(before, acknowledged)

    pids = {name: parent(start, name, file, 0) for name, file in files.items()}
    try:
        for trial in range(24):
            name, other = chance.sample("ab", 2)
            wait_for_progress(name, chance.randrange(20, 400))
            if trial % 4 == 0:
                daemon.restart(signal.SIGTERM if trial % 12 == 8 else signal.SIGKILL)
                continue
            os.kill(pids[name], signal.SIGSTOP)
            wait_for_progress(other, 100)
            os.kill(pids[name], signal.SIGKILL)
            assert parent(os.waitpid, pids[name], 0)[1] == signal.SIGKILL
            assert stamp_of(reader.get(name)) - progress[name][0] in (0, 1)
            pids[name] = parent(start, name, files[name], trial)
    finally:
        for pid in pids.values():
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: [each.name for each in reader.list_buffers()] == ["a", "b"])
    assert "lost" not in daemon.log


def scribble(seed):
    """Damages its own tenant's table, and then makes the daemon read it in every way."""
    chance, damaged = random.Random(seed), 0
    errors = ml.Error, TypeError  # Its own values may now be anything.
    for index in range(60):
        with contextlib.suppress(*errors):
            ml.put(f"v{index}", {"a": stamped(index, 64)}, replace=True, persistent=index % 3 > 0)
    with contextlib.suppress(*errors):
        for memory in map_table(200):
            words, damaged = np.frombuffer(memory, "uint64"), damaged + 1
            used = np.flatnonzero(words.copy())
            for _ in range(chance.choice([1, 10, 300])):
                at = chance.choice([chance.randrange(8), chance.randrange(len(words)), *used[:1]])
                at = (
                    used[chance.randrange(len(used))] if len(used) and chance.random() < 0.7 else at
                )
                flipped = int(words[at]) ^ 1 << chance.randrange(64)
                words[at] = chance.choice([flipped, flipped, 0, 2**64 - 1, chance.getrandbits(64)])
            if chance.random() < 0.1:
                memory[:] = chance.randbytes(len(memory))
    with contextlib.suppress(*errors):
        for buffer in ml.list_buffers():
            actions = [buffer.swap_out, lambda b=buffer: b.share(everyone=True), buffer.view]
            actions += [lambda b=buffer: ml.get(b.name, writable=True), lambda b=buffer: b.state]
            with contextlib.suppress(*errors):
                chance.choice([*actions, lambda b=buffer: ml.delete(b.name)])()
    with contextlib.suppress(*errors):
        sweep()
    return damaged


def test_a_client_that_scribbles_on_its_table_harms_no_other_tenant(box):
    daemon = box.serve(supervise=True)
    client, vandal = box.client(), box.worker(fresh=True, tenant="vandal")
    open_table(client, 4096)
    client.put("kept", stamped(1))
    damaged = 0
    for seed in range(40):
        damaged += vandal(scribble, seed)
        client.put("name", stamped(seed), replace=True)
        assert (stamp_of(client.get("name")), stamp_of(client.get("kept"))) == (seed, 1)
        assert [each.name for each in list_all(daemon.call)] == ["keeper", "kept", "name"]
        if seed % 16 == 15:
            daemon.restart()
    assert damaged > 40 and "small values of tenant vandal" in daemon.log
    assert "Traceback" not in daemon.log, daemon.log
    daemon.stop(signal.SIGKILL)  # The vandal's names may be impossible to list, and so to delete.
