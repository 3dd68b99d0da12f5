"""What is under way when the daemon dies, and what workers do until the next one serves."""

import pickle
import signal

import numpy as np
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import drop, fill, has_pattern, held, hold, in_child, pattern
from memlease._internal.lease.channel import LeaseChannel

pytestmark = pytest.mark.operations


def serve(box, **flags):
    return box.serve(**({} if box.device == "gpu0" else {"gpu_capacity": 0}), **flags)


def channel_of(client):
    return client._connector.current_session().channel


def lose_the_answer(client, method, then):
    """The daemon carries the next such call out, and `then` ends it with its answer unread."""
    sender = channel_of(client).latest.transport
    call = sender.call

    def lose(name, *arguments):
        response = call(name, *arguments)
        if name != method:
            return response
        then()
        raise sender.gone()

    sender.call = lose


@pytest.mark.parametrize("supervise", [True, False])
def test_a_claim_outlasts_the_draft_that_a_restart_undoes(box, supervise):
    daemon, client, waiter = serve(box, supervise=supervise), box.client(), box.worker()

    def factory():
        before = daemon.stats()["requestCount"]
        waiter.start(lambda: has_pattern(ml.get_or_create("x", lambda: pattern(MiB, 2)), 1))
        wait_until(lambda: daemon.stats()["requestCount"] > before)
        return pattern(MiB, 1)

    def restart():
        daemon.restart()
        wait_until(lambda: daemon.stats()["requestCount"] >= 5)  # The waiter has asked again.

    lose_the_answer(client, "CreateBuffer", restart)
    assert has_pattern(client.get_or_create("x", factory), 1)
    assert waiter.result()


def test_a_lease_whose_welcome_is_lost_leaves_no_ghost(box, monkeypatch):
    daemon, connect = serve(box), LeaseChannel._connect

    def lose(channel, fds):
        connection, _ = connect(channel, fds)
        monkeypatch.undo()
        daemon.restart()
        connection.close()
        raise connection.local.gone()

    monkeypatch.setattr(LeaseChannel, "_connect", lose)
    box.client()
    assert [lease["absent"] for lease in daemon.stats()["leases"]] == [False]


def test_a_client_that_is_closed_in_a_long_outage_leaves_no_ghost(box):
    daemon, client = serve(box), box.client()
    client.create("draft", MiB, "cpu")
    daemon.stop()
    channel = channel_of(client)
    wait_until(lambda: channel._disconnected_at)
    channel._disconnected_at -= 24 * 3600
    client.close()
    assert not channel.say_goodbye()
    daemon.start()
    wait_until(lambda: not daemon.stats()["leases"] and not box.used())


def test_a_loan_that_is_given_up_in_an_outage_is_undone(box):
    daemon, client = serve(box), box.client()
    block = client.alloc(MiB, "cpu_shared")

    def interrupt():
        daemon.stop(signal.SIGKILL)
        raise KeyboardInterrupt

    lose_the_answer(client, "LendBlock", interrupt)
    with pytest.raises(KeyboardInterrupt):
        pickle.dumps(block)
    daemon.start()
    wait_until(lambda: daemon.stats()["bufferCount"] == 0)


def test_no_id_comes_again_when_the_clock_is_set_back(box):
    daemon, client = serve(box), box.client()
    client.put("kept", pattern(MiB, 1)).swap_out()
    deleted = client.put("deleted", b"old")
    client.delete("deleted")
    with daemon.altered("import time; time.time_ns = lambda: 10**18"):
        daemon.restart()
    assert client.put("new", b"new")._info.id > deleted._info.id + 1000
    assert has_pattern(client.get("kept"), 1)


def test_a_worker_can_use_the_capacity_that_a_restart_adds(box, device):
    daemon, worker = serve(box), box.worker()
    with pytest.raises(ml.OutOfMemoryError):
        worker(ml.alloc, 200 * MiB, device)
    daemon._command += ["--cpu-capacity=256MiB", *["--gpu-capacity=256MiB"] * (device == "gpu0")]
    daemon.restart(signal.SIGTERM)
    worker(lambda: hold("block", ml.alloc(200 * MiB, device)))
    assert box.used() == 200 * MiB


@pytest.mark.parametrize("supervise", [True, False])
def test_what_is_sent_by_reference_arrives_after_a_restart(box, supervise):
    daemon, sender, receiver = serve(box, supervise=supervise), box.worker(), box.worker()

    def send():
        block = ml.alloc(MiB, "cpu_shared")
        fill(np.frombuffer(block, "u1"), 1)
        hold("view", ml.put("x", pattern(MiB, 2), persistent=False).view())
        return pickle.dumps((block, ml.open("x")))

    sent = sender(send)
    daemon.restart()
    receiver(lambda: hold("got", pickle.loads(sent)))
    receiver(lambda: hold("view", held("got")[1].view()))
    sender(lambda: fill(ml.empty(MiB, "u1", "cpu_shared"), 3).size)
    daemon.restart()
    assert receiver(lambda: has_pattern(np.frombuffer(held("got")[0], "u1"), 1))
    assert receiver(lambda: has_pattern(held("view"), 2))
    for worker in receiver, sender:
        worker(drop)
    sender(lambda: ml.delete("x"))
    wait_until(lambda: sender(ml.release_all) or not box.used())


def test_a_parked_region_gives_way_after_a_restart(box, device):
    daemon, owner, other = serve(box), box.worker(), box.worker()

    def park():
        with ml.region("r", device) as region:
            hold("x", fill(ml.empty(100 * MiB, "u1", device)))
        region.park()

    owner(park)
    daemon.restart()
    assert other(lambda: ml.alloc(100 * MiB, device, timeout=60).size) == 100 * MiB
    assert owner(lambda: ml.region("r").state) == "asleep"
    daemon.restart()
    assert owner(lambda: ml.region("r").wake(timeout=60) or has_pattern(held("x")))


def test_a_ttl_runs_on_through_a_restart(box):
    daemon, client = serve(box, supervise=True), box.client()
    client.put("long", b"1", ttl=1000)
    client.put("short", b"1", ttl=0.5)
    daemon.restart()
    wait_until(lambda: len(client.list_buffers()) == 1)
    assert 900 < client.open("long")._info.ttl_seconds < 1000 - 0.4


def test_ctrl_c_ends_a_wait_for_the_next_daemon_and_a_child_forked_then_has_its_own_lease(box):
    daemon, worker = serve(box), box.worker(env={"MEMLEASE_TIMEOUT": "inf"})
    worker(lambda: hold("view", ml.put("x", pattern(MiB), persistent=False).view()))
    daemon.stop(signal.SIGKILL)

    def interrupted():
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for call in lambda: ml.alloc(MiB, "cpu"), lambda: ml.get("x"), ml.Client:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            with pytest.raises(KeyboardInterrupt):
                call()

    worker(interrupted)
    worker.start(in_child, lambda: has_pattern(ml.get("x")) and has_pattern(held("view")))
    daemon.start()
    assert worker.result() == 0
    wait_until(lambda: [lease["pid"] for lease in daemon.stats()["leases"]] == [worker.pid])
    assert box.used() == MiB


def test_a_hook_goes_on_through_a_restart(box, device):
    daemon, worker = serve(box), box.worker(fresh=True)

    def make(size):
        return (np if device == "cpu" else __import__("cupy")).empty(size, "u1")

    worker(lambda: (ml.numpy if device == "cpu" else ml.cupy).install() and None)
    worker(lambda: hold("before", fill(make(8 * MiB), 1)) or make(MiB).size)
    daemon.stop(signal.SIGKILL)
    worker(lambda: hold("during", make(1000)))
    worker.start(lambda: hold("after", make(64 * MiB)))
    daemon.start()
    worker.result()
    assert worker(lambda: has_pattern(held("before"), 1))
    assert daemon.lease_of(worker.pid)["liveBytes"] >= 72 * MiB


def test_a_client_that_ends_as_the_daemon_dies_leaves_no_ghost(box, transport):
    daemon, client = serve(box, supervise=True), box.client()
    client.put("x", pattern(MiB))
    array, session = client.get("x"), client._connector.current_session()
    client.close()
    daemon.pause()  # So it never reads the last release.
    del array
    session.channel.say_goodbye()
    daemon.restart()
    wait_until(lambda: not daemon.stats()["leases"])
    box.client().open("x").swap_out()
