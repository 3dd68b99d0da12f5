"""The daemon dies or is replaced, and its workers carry on."""

import contextlib
import os
import pickle
import resource
import signal
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.daemon import cli
from harness.inside import drop, fill, has_pattern, held, hold, pattern
from memlease._internal import default
from memlease.v1.lease_pb2 import Hello
from memlease.v1.local_pb2 import LocalRequest
from memlease.v1.memory_pb2 import OpenLeaseRequest, SetQuotaRequest
from memlease_common import wire
from memlease_common.transport.local import LocalTransport
from memlease_server import linux

pytestmark = pytest.mark.operations


def serve(box, supervise=False, **flags):
    """With no supervisor, only the workers and the disk keep anything."""
    flags |= {} if box.device == "gpu0" else {"gpu_capacity": 0}
    return box.serve(supervise=supervise, **flags)


def usage(daemon):
    stats = daemon.stats()
    pools = [(e["usedBytes"], e.get("swappedBytes")) for e in stats["devices"] + stats["tiers"]]
    return pools, stats["leases"], stats["tenants"], stats["bufferCount"]


@pytest.mark.gpu_first
def test_all_that_a_worker_holds_outlasts_two_daemons(box, device, transport):
    daemon, worker = serve(box), box.worker(quota="100MiB", tenant="a")
    daemon.call("SetQuota", SetQuotaRequest(tenant="a", device="cpu0", quota_bytes=90 * MiB))

    def set_up():
        hold("own", fill(ml.empty(4 * MiB, "uint8", device), seed=1))
        ml.put("viewed", pattern(MiB, 2), device=device)
        hold("view", ml.get("viewed"))
        hold("draft", ml.create("draft", MiB, device))
        hold("drafted", fill(held("draft").view(), seed=3))
        for name in "asleep", "awake":
            with ml.region(name, device):
                hold(name, fill(ml.empty(4 * MiB, "uint8", device), seed=4))
        ml.region("asleep").sleep()

    def go_on():
        held("draft").publish()
        ml.region("awake").sleep()
        for name in "asleep", "awake":
            ml.region(name).wake()
        seeds = {"own": 1, "view": 2, "asleep": 4, "awake": 4}
        return all(has_pattern(held(name), seed) for name, seed in seeds.items())

    worker(set_up)
    states = {"asleep": "asleep", "awake": "awake"}.items()
    wait_until(lambda: states <= {(e["name"], e["state"]) for e in usage(daemon)[1][0]["regions"]})
    before = usage(daemon)
    for number in signal.SIGKILL, signal.SIGTERM:
        daemon.restart(number)
        assert usage(daemon) == before
    assert worker(go_on)
    other = box.worker(tenant="a")
    assert other(lambda: has_pattern(ml.get("viewed"), 2) and has_pattern(ml.get("draft"), 3))
    with pytest.raises(ml.OutOfMemoryError, match="quota"):
        other(ml.alloc, 91 * MiB, "cpu")
    worker(lambda: ml.delete("viewed") or ml.delete("draft"))


@pytest.mark.gpu_first
def test_a_supervisor_keeps_what_nobody_holds(box, device):
    daemon, worker = serve(box, supervise=True), box.worker()
    supervisor = psutil.Process(daemon.process.pid)
    idle = supervisor.num_fds()
    worker(lambda: ml.put("resident", pattern(MiB, 1), device=device) and None)
    worker(lambda: ml.put("swapped", pattern(MiB, 2), device=device).swap_out())
    worker(lambda: default.connected().close())
    for number in signal.SIGKILL, signal.SIGUSR2:
        daemon.restart(number)
    assert daemon.stats()["kept"] and "lost" not in daemon.log

    reader = box.worker()
    assert reader(lambda: has_pattern(ml.get("resident"), 1) and has_pattern(ml.get("swapped"), 2))
    reader(lambda: ml.open("resident").swap_out())
    reader(lambda: ml.delete("resident") or ml.delete("swapped"))
    box.wait_for_used(0)
    daemon.restart()  # Which empties the cache.
    wait_until(lambda: supervisor.num_fds() <= idle)
    assert box.cli("stop").returncode == 0
    assert daemon.process.wait(30) == 0


def test_a_kill_with_no_descriptor_store_keeps_what_is_swapped_and_names_what_is_lost(box, device):
    daemon, worker = serve(box, pinned_capacity=0), box.worker()

    def put(address):
        with ml.Client(address) as client:
            client.put("swapped", {"a": pattern(MiB)}, device=device).swap_out()
            for name in "xyz":
                client.put(name, pattern(9), device=device)

    worker(put, daemon.address)
    wait_until(lambda: len(daemon.stats()["leases"]) == 1)
    worker(lambda: hold("handle", ml.open("x")))
    daemon.restart()

    assert "lost buffer 'x'" in daemon.log and daemon.stats()["lostBufferCount"] == 3
    assert [row.split()[0] for row in box.cli("ls", "--lost").stdout.splitlines()[1:]] == [*"xyz"]
    for ask in (
        lambda: ml.get("x", timeout=1000),
        lambda: ml.open("x"),
        lambda: held("handle").view(),
    ):
        with pytest.raises(ml.DataLossError, match="'x' was lost"):
            worker(ask)
    daemon.restart()
    assert worker(lambda: has_pattern(ml.get("swapped")["a"]))
    assert worker(lambda: [each.name for each in ml.list_buffers()]) == ["swapped"]

    newcomer = box.worker().start(lambda: bytes(ml.get("x", timeout=1000)))
    worker(lambda: ml.put("x", b"new") and ml.delete("y"))
    assert newcomer.result() == b"new"
    assert worker(lambda: bytes(ml.get_or_create("z", lambda: b"again"))) == b"again"
    assert daemon.stats()["lostBufferCount"] == 0


def test_calls_that_wait_go_on_waiting(box, transport):
    daemon, hog, reader, grower = serve(box), box.worker(), box.worker(), box.worker()
    hog(lambda: hold("all", ml.alloc(120 * MiB, "cpu")))
    before = daemon.stats()["requestCount"]
    reader.start(lambda: bytes(ml.get("late", timeout=1000)))
    grower.start(lambda: ml.alloc(100 * MiB, "cpu", timeout=1000).size)
    wait_until(lambda: daemon.stats()["requestCount"] >= before + 3)
    daemon.restart()
    assert not reader.done and not grower.done
    hog(lambda: ml.put("late", b"here") and drop())
    assert (reader.result(), grower.result()) == (b"here", 100 * MiB)


def test_what_is_freed_while_no_daemon_runs_leaves_the_accounting(box):
    daemon, client, closing, dying = serve(box), box.client(), box.client(), box.worker(fresh=True)
    first, second = client.alloc(8 * MiB, "cpu"), client.alloc(4 * MiB, "cpu_shared")
    client.alloc(16 * MiB, "cpu").free()
    block = closing.alloc(MiB, "cpu")
    dying(lambda: hold("block", ml.alloc(MiB, "cpu")))
    daemon.stop(signal.SIGKILL)
    second.free(direct=True)
    client._connector.current_session().release(client._connector.current_session().trim(None))
    closing.close()
    dying.kill()
    daemon.start()
    box.wait_for_used(first.size)
    assert [each["liveBytes"] for each in daemon.stats()["leases"]] == [first.size]
    assert block.size == MiB


def test_a_stopped_worker_keeps_its_memory_and_brings_it_back_late(box):
    daemon, worker = serve(box), box.worker()
    worker(lambda: hold("view", ml.put("x", pattern(100 * MiB)).view()))
    worker.pause()
    daemon.restart()
    assert daemon.lease_of(worker.pid)["absent"]
    client = box.client()
    with pytest.raises(ml.OutOfMemoryError):
        client.alloc(100 * MiB, "cpu")
    with pytest.raises(ml.DataLossError):
        client.get("x")
    worker.resume()
    wait_until(lambda: not daemon.lease_of(worker.pid)["absent"])
    assert has_pattern(client.get("x"))


@contextlib.contextmanager
def dying_before_it_is_heard(daemon, client, method):
    """The daemon carries the call out, and is killed with its answer unread."""
    link = client._connector.session().channel.latest.transport
    call, struck = link.call, []

    def lose_the_answer(name, *arguments):
        response = call(name, *arguments)
        if name != method:
            return response
        struck.append(name)
        daemon.restart()
        raise link.gone()

    link.call = lose_the_answer
    yield
    assert struck == [method]


def test_a_call_whose_answer_is_lost_takes_effect_once(box):
    daemon, client = serve(box, supervise=True), box.client()
    with dying_before_it_is_heard(daemon, client, "CreateBuffer"):
        client.put("small", b"1")
    with dying_before_it_is_heard(daemon, client, "PublishBuffer"):
        client.put("large", pattern(MiB))
    with dying_before_it_is_heard(daemon, client, "DeleteBuffer"):
        client.delete("small")
    with dying_before_it_is_heard(daemon, client, "CreateBuffer"):
        client.create("draft", MiB, "cpu").publish()
    with dying_before_it_is_heard(daemon, client, "Allocate"):
        block = client.alloc(100 * MiB, "cpu_shared")
    box.wait_for_used(block.size + 2 * MiB)
    assert has_pattern(client.get("large"))


def test_nothing_is_gained_by_what_a_client_claims(box):
    daemon, owner, cheat = serve(box), box.worker(), box.worker(tenant="cheat")
    owner(lambda: hold("view", ml.put("secret", pattern(MiB)).view()))
    secret = owner(lambda: default.connected().session().channel.holds.ids())

    def prepare():
        hold("view", ml.put("mine", pattern(MiB, 1)).view())
        hold("block", ml.alloc(MiB, "cpu"))
        holds = default.connected().session().channel.holds
        forged = linux.memfd_create("forged")
        os.ftruncate(forged, MiB)
        for hold_id in [*holds.ids(), *secret]:
            holds.forget([hold_id])
            holds.add(hold_id, 100 * MiB)
            holds.keep(hold_id, forged, essential=True)

    cheat(prepare)
    used = box.used()
    daemon.restart()
    assert box.used() == used
    assert box.worker()(lambda: has_pattern(ml.get("secret")))
    with pytest.raises(ml.DataLossError):
        box.worker(tenant="cheat")(ml.get, "mine")

    with contextlib.closing(LocalTransport(daemon.address).open_stream()) as stream:
        stream.send(OpenLeaseRequest(hello=Hello(key=bytes(16), resume=True)), wait=True)
        with pytest.raises(ml.NotFoundError, match="no such lease"):
            stream.receive([], forever=False)


def test_a_client_keeps_descriptors_within_a_share_of_its_limit(box):
    def hold_many():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        before = psutil.Process().num_fds()
        hold("views", [ml.put(str(number), b"1").view() for number in range(200)])
        return psutil.Process().num_fds() - before

    assert box.worker(fresh=True)(hold_many) <= 25


def test_idle_mappings_give_their_descriptors_up_to_memory_in_use(box, device):
    daemon, worker = serve(box), box.worker(fresh=True)

    def read_many_and_keep_one():
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        for number in range(40):
            ml.put(str(number), b"1", device=device).view()
        hold("view", ml.put("in use", pattern(MiB), device=device).view())
        hold("block", fill(ml.empty(MiB, "uint8", "cpu_shared")))

    worker(read_many_and_keep_one)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    message = worker(lambda: bytes(ForkingPickler.dumps(held("block"))))
    assert box.worker()(
        lambda: has_pattern(ml.get("in use")) and has_pattern(pickle.loads(message))
    )


def test_smaller_settings_take_nothing_away(box):
    daemon, client = serve(box), box.client()
    block = client.alloc(100 * MiB, "cpu")
    daemon._command.append("--cpu-capacity=10MiB")
    daemon.restart()
    assert daemon.pool_stats("cpu")["capacityBytes"] == box.used() == block.size


def test_a_swapped_buffer_waits_for_a_gpu_that_is_away(box):
    daemon, worker = box.serve(), box.worker()
    worker(lambda: ml.put("x", pattern(MiB), device="gpu0").swap_out())
    daemon._command.append("--gpu-capacity=0")
    daemon.restart(signal.SIGTERM)
    assert "wait for a GPU" in daemon.log and worker(ml.list_buffers) == []
    daemon._command.pop()
    daemon.restart(signal.SIGTERM)
    assert worker(lambda: has_pattern(ml.get("x")))


def test_a_client_of_a_later_release_is_told_why_not(box):
    with contextlib.closing(LocalTransport(box.daemon.address).open_stream()) as stream:
        stream.send(OpenLeaseRequest(hello=Hello(least_revision=wire.REVISION + 1)), wait=True)
        with pytest.raises(ValueError, match="upgrade the daemon"):
            stream.receive([], forever=False)
    with pytest.raises(ValueError, match="older than its client"):
        box.daemon.link._exchange(LocalRequest(method="Teleport"), [])


def test_a_private_daemon_supervises_itself_and_is_started_again_by_the_next_call(box):
    settings = {"ADDRESS": "", "RUNTIME_DIR": box.folder, "SWAP_DIR": box.folder, "GPU_CAPACITY": 0}
    env = {f"MEMLEASE_{key}": str(value) for key, value in settings.items()}
    try:
        writer = box.bare_worker(env)
        writer(lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))  # As servers do.
        writer(lambda: ml.put("x", pattern(MiB)) and None)
        first = writer(ml.stats)["daemonPid"]
        writer.kill()
        os.kill(first, signal.SIGKILL)
        reader = box.bare_worker(env)
        assert reader(lambda: has_pattern(ml.get("x")))
        second = reader(ml.stats)["daemonPid"]
        assert cli("stop", "--runtime-dir", box.folder).returncode == 0
        assert len({first, second, reader(ml.stats)["daemonPid"]}) == 3
        assert box.bare_worker(env)(lambda: has_pattern(ml.get("x")))
    finally:
        cli("stop", "--runtime-dir", box.folder)


def test_the_supervisor_ends_a_daemon_that_hangs_and_gives_up_on_a_wrong_setting(box):
    daemon, client = serve(box, supervise=True, env={"WATCHDOG_USEC": "3000000"}), box.client()
    client.put("x", pattern(MiB))
    daemon.restart(signal.SIGSTOP)
    assert "has hung for 3 s" in daemon.log and has_pattern(client.get("x"))
    second = cli("serve", "--runtime-dir", daemon.address)
    assert second.returncode == 1 and "running at" in second.stderr
