"""Sharing while processes die, fork, lack a GPU, or sit in containers."""

import itertools
import os
import signal
import socket
import subprocess
import sys

import cloudpickle
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import drop, fill, fork_until, has_pattern, held, hold, pattern
from memlease_common.wire import list_all

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import this file.

SIZE = 2 * MiB

# For tests that start a process each time.
each_device_and_transport_once = pytest.mark.parametrize(
    ("device", "transport"), [("cpu", "grpc"), ("gpu0", "local")]
)


# Kills


def fork_and_stop_at(step, action):
    """Gives the pid of a child that has stopped in `action`, or None if that has fewer steps.

    A step is a message sent or received, a mapping made, or a copy.
    """
    pid = os.fork()
    if pid:
        _, status = os.waitpid(pid, os.WUNTRACED)
        assert os.WIFSTOPPED(status) or status == 0
        return pid if status else None

    steps = itertools.count()

    def watch(frame, event, function):
        if event == "c_return":
            is_step = isinstance(getattr(function, "__self__", None), socket.socket)
            is_step = is_step and function.__name__.startswith(("send", "recv"))
        else:
            is_step = event == "return" and frame.f_code.co_name in ("_mmap", "map_fd", "_copy")
        if is_step and next(steps) == step:
            os.kill(os.getpid(), signal.SIGSTOP)

    try:
        ml.stats()
        sys.setprofile(watch)
        action()
        os._exit(0)
    finally:
        os._exit(1)


class Victims:
    """Processes to kill, on a daemon that caches nothing: a cached segment holds a descriptor."""

    def __init__(self, box):
        self._box, self._daemon = box, box.serve(env={"MEMLEASE_CACHE_SECONDS": "0"})
        self._parent = box.bare_worker(env=box.env())
        # So that no child has to import them. None of them initialises CUDA.
        modules = ["memlease"] + ["cupy", "cuda.bindings.driver"] * (box.device != "cpu")
        self._parent(lambda: all(map(__import__, modules)))

    def at_every_step(self, action):
        """Yields a function that kills a process at the next step. Then all must be as before."""
        baseline = self._totals()
        for step in itertools.count():
            pid = self._parent(fork_and_stop_at, step, action)
            if pid is None:
                break
            try:
                yield lambda pid=pid: os.kill(pid, signal.SIGKILL)
            finally:
                os.kill(pid, signal.SIGKILL)
                self._parent(os.waitpid, pid, 0)
            wait_until(lambda: self._is_back_to(baseline), f"{baseline} after step {step}")
        assert step >= 3

    def _is_back_to(self, baseline):
        """The baseline may count a descriptor that the daemon was about to close."""
        *usage, descriptors = self._totals()
        return tuple(usage) == baseline[:2] and descriptors <= baseline[2]

    def _totals(self):
        wait_until(lambda: not self._daemon.pool_stats(self._box.device)["cachedBytes"])
        return self._box.used(), len(self._daemon.stats()["leases"]), self._daemon.descriptors()


def test_a_creator_killed_at_any_step_leaves_nothing_behind(box, device):
    def create():
        ml.put("put", pattern(SIZE), device=device, persistent=False)
        fill(ml.create("draft", SIZE, device).view())

    for kill in Victims(box).at_every_step(create):
        kill()


def test_a_reader_killed_at_any_step_holds_nothing(box, device):
    victims = Victims(box)
    owner = box.worker()

    def put():
        ml.put("name", pattern(SIZE), device=device)

    owner(put)
    for kill in victims.at_every_step(lambda: hold("view", ml.get("name"))):
        owner(ml.delete, "name")
        kill()
        box.wait_for_used(0)
        owner(put)


def test_a_factorys_caller_killed_at_any_step_hangs_no_waiter(box, device):
    victims = Victims(box)
    waiter = box.worker()
    waiter(ml.stats)  # Its connection for calls belongs in the baseline.

    def attach():
        return has_pattern(ml.get_or_create("name", lambda: pattern(SIZE), device=device))

    for kill in victims.at_every_step(attach):
        before = box.daemon.stats()["requestCount"]
        waiter.start(attach)
        wait_until(lambda before=before: box.daemon.stats()["requestCount"] > before)
        kill()
        assert waiter.result()
        waiter(ml.delete, "name")


@each_device_and_transport_once
def test_a_killed_process_loses_its_drafts_its_brief_names_and_its_views(box, device, transport):
    survivor, victim = box.worker(), box.worker(fresh=True)

    def take():
        ml.put("lasting", pattern(SIZE), device=device)
        ml.put("brief", pattern(SIZE), device=device, persistent=False)
        hold("view", ml.put("deleted", pattern(SIZE), device=device).view())
        ml.delete("deleted")
        hold("draft", ml.create("draft", SIZE, device).view())

    victim(take)
    survivor(lambda: hold("brief", ml.get("brief")))
    assert box.used() == 4 * SIZE
    victim.kill()
    box.wait_for_used(2 * SIZE)
    assert survivor(lambda: [buffer.name for buffer in ml.list_buffers()]) == ["lasting"]
    survivor(lambda: ml.create("draft", SIZE, device).close())
    assert survivor(lambda: has_pattern(held("brief")) and has_pattern(ml.get("lasting")))


@pytest.mark.standin
@pytest.mark.parametrize("function", ["cuMemImportFromShareableHandle", "cuMemcpyAsync"])
def test_a_put_that_fails_half_way_leaves_the_old_value(box, function):
    box.serve(env={"MEMLEASE_CACHE_SECONDS": "0"})
    worker = box.worker()
    worker(lambda: ml.put("name", pattern(SIZE), device="gpu0") and None)
    box.gpus.fail(function, 999, pid=worker.pid)
    with pytest.raises(ml.Error, match=function):
        worker(lambda: ml.put("name", pattern(SIZE, seed=1), device="gpu0", replace=True))
    box.wait_for_used(SIZE, "gpu0")
    assert worker(lambda: has_pattern(ml.get("name")))


# Views


def churn(device):
    """Writes over whatever segments of that size are free."""
    for seed in range(1, 4):
        ml.put("churn", pattern(SIZE, seed), device=device, replace=True)
        assert has_pattern(ml.get("churn"), seed)
    ml.delete("churn")


def test_a_view_survives_delete_replace_and_close_and_stays_charged(box, device, transport):
    owner, reader = box.worker(), box.worker()
    for name in "deleted", "replaced", "closed":
        owner(lambda name=name: ml.put(name, pattern(SIZE), device=device) and None)

    def take_views():
        with ml.open("closed") as buffer:
            hold("views", [ml.get("deleted"), ml.get("replaced"), buffer.view()])

    reader(take_views)
    owner(lambda: ml.put("replaced", b"", replace=True) and None)
    for name in "deleted", "replaced", "closed":
        owner(ml.delete, name)
    for worker in owner, reader:
        worker(churn, device)
    assert reader(lambda: all(map(has_pattern, held("views"))))
    box.wait_for_used(3 * SIZE)
    reader(drop)
    box.wait_for_used(0)


@pytest.mark.parametrize("parent_ends", [False, True], ids=["parent drops it", "parent is killed"])
def test_a_forked_childs_view_survives_too(box, transport, parent_ends):
    other, parent = box.worker(), box.worker(fresh=True)
    go, verdict = box.folder / "go", box.folder / "verdict"

    def fork():
        view = ml.put("name", pattern(SIZE)).view()
        if os.fork() == 0:
            try:
                wait_until(go.exists)
                verdict.symlink_to("intact" if has_pattern(view) else "changed")
            finally:
                os._exit(0)

    parent(fork)
    try:
        parent(ml.delete, "name")
        parent(churn, "cpu")
        if parent_ends:
            parent.kill()
        box.wait_for_used(SIZE)
        other(churn, "cpu")
    finally:
        go.touch()
    wait_until(verdict.is_symlink)
    assert os.readlink(verdict) == "intact"
    box.wait_for_used(0)


def test_a_buffer_stays_in_place_for_a_forked_child_whose_parent_has_ended(box):
    daemon = box.serve(cpu_capacity=32 * MiB)
    client, parent, go = box.client(), box.worker(fresh=True), box.folder / "go"

    def fork():
        ml.put("read before", pattern(4 * MiB)).view()
        view = ml.get(ml.put("inherited", pattern(20 * MiB)).name, writable=True)
        if (child := os.fork()) == 0:
            try:
                wait_until(go.exists)
                view[:] = 7
            finally:
                os._exit(0)
        hold("view", ml.put("read after", pattern(4 * MiB)).view())
        return child

    def readers():
        return {each.name: list(each.reader_pids) for each in list_all(daemon.call)}

    child = parent(fork)
    try:
        parent.kill()
        wait_until(lambda: not daemon.lease_of(parent.pid))
        for _ in range(2):
            wait_until(lambda: readers()["inherited"] == [child])
            client.alloc(10 * MiB, "cpu").free(direct=True)  # The other two make room.
            with pytest.raises(ml.OutOfMemoryError, match=f"'inherited'.*pid {child}"):
                client.alloc(16 * MiB, "cpu")
            with pytest.raises(ml.InUseError, match="forked child"):
                client.open("inherited").swap_out()
            daemon.restart()
    finally:
        go.touch()
    wait_until(lambda: client.alloc(30 * MiB, "cpu", failsafe=True)).free(direct=True)
    assert (client.get("inherited") == 7).all()


def test_a_descendant_that_is_forked_after_the_parent_has_ended_is_listed_too(box):
    daemon, parent = box.serve(), box.worker(fresh=True)
    again, go = box.folder / "again", box.folder / "go"

    def fork():
        hold("view", ml.put("inherited", pattern(4 * MiB)).view())
        if os.fork() == 0:
            try:
                wait_until(again.exists)
                os.fork()
                wait_until(go.exists)
            finally:
                os._exit(0)

    def count():
        return sum(len(each.reader_pids) for each in list_all(daemon.call))

    parent(fork)
    try:
        parent.kill()
        wait_until(lambda: not daemon.lease_of(parent.pid) and count() == 1)
        again.touch()
        wait_until(lambda: count() == 2)
    finally:
        again.touch(), go.touch()


def test_after_a_stop_a_forked_child_keeps_only_its_own_copy_in_place(box):
    daemon = box.serve()
    client, parent, go = box.client(), box.worker(fresh=True), box.folder / "go"

    def fork():
        hold("view", ml.put("name", pattern(SIZE)).view())
        fork_until(go)

    parent(fork)
    try:
        parent.kill()
        wait_until(lambda: not daemon.lease_of(parent.pid))
        daemon.restart(signal.SIGTERM)
        assert has_pattern(client.get("name"))
        client.open("name").swap_out()
        box.wait_for_used(SIZE)
    finally:
        go.touch()
    box.wait_for_used(0)


def test_a_client_holds_more_buffers_than_it_may_open_files(box, device):
    if device != "cpu":
        box.serve(gpu_capacity="512MiB")

    def check():
        import resource

        import psutil

        ml.put("first", b"x", device=device).view()
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = psutil.Process().num_fds() + 16
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        try:
            seeds = range(limit + 16)
            views = [ml.put(str(seed), pattern(5000, seed), device=device).view() for seed in seeds]
            return all(map(has_pattern, views, seeds))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    assert box.worker(fresh=True)(check)


# Containers


@each_device_and_transport_once
def test_a_worker_that_shares_only_the_runtime_directory_attaches_and_is_missed(
    box, need, device, transport
):
    container = [
        *("unshare", "--user", "--map-root-user", "--pid", "--ipc", "--mount", "--mount-proc"),
        *("--fork", "--kill-child", "sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"),
    ]
    need("unshare")
    need("user namespaces", subprocess.run([*container, "true"]).returncode == 0)
    outside, inside = box.worker(), box.worker(prefix=container)
    assert inside(os.getpid) == 1

    outside(lambda: ml.put("in", pattern(SIZE), device=device) and None)
    inside(lambda: hold("view", ml.get("in")))
    inside(lambda: ml.put("out", held("view"), persistent=False) and None)
    assert outside(lambda: has_pattern(ml.get("out")))
    outside(ml.delete, "in")
    assert box.used() == 2 * SIZE

    inside.kill()
    box.wait_for_used(0)
    assert len(box.daemon.stats()["leases"]) == 1


@pytest.mark.parametrize("visible", ["", pytest.param("1", marks=pytest.mark.standin)])
def test_a_buffer_on_a_gpu_that_the_reader_lacks_names_it_and_the_remedy(box, visible):
    owner, reader = box.worker(), box.worker(env={"CUDA_VISIBLE_DEVICES": visible})
    owner(lambda: ml.put("name", pattern(SIZE), device="gpu0") and None)
    uuid = reader(lambda: ml.open("name").device)
    assert uuid.startswith("GPU-")
    with pytest.raises(ml.NotFoundError, match=f"{uuid}.*CUDA_VISIBLE_DEVICES"):
        reader(ml.get, "name")
    owner(ml.delete, "name")
    box.wait_for_used(0, "gpu0")


@pytest.mark.standin
def test_a_reader_that_numbers_the_gpus_otherwise_finds_the_right_one(box):
    owner, reader = box.worker(), box.worker(env={"CUDA_VISIBLE_DEVICES": "2,0"})
    owner(lambda: ml.put("name", pattern(SIZE), device="gpu0") and None)
    reader(lambda: hold("array", ml.get("name")))
    assert reader(lambda: (held("array").device.id, has_pattern(held("array")))) == (1, True)
