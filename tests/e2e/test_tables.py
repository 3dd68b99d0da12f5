"""Small values in a tenant's table mean what any other buffer means."""

import contextlib
import itertools
import math
import os
import signal
import subprocess
import sys
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import drop, fork_until, has_pattern, held, hold, in_child, pattern
from harness.tables import KEEPER, call, is_in_table, open_table, stamp_of, stamped, sweep
from memlease.v1 import memory_pb2 as pb
from memlease_common.wire import list_all


def with_table(box, size=100, **options):
    open_table(client := box.client(**options), size)
    return client


def names(client):
    return [buffer.name for buffer in client.list_buffers() if buffer.name != KEEPER]


@pytest.mark.parametrize("size", [0, 4096, MiB])
def test_a_cycle_needs_no_daemon(box, transport, size):
    daemon = box.serve()
    writer, reader = with_table(box, size), box.client()

    def cycle(seed):
        writer.put("frame", pattern(size, seed))
        assert has_pattern(reader.get("frame"), seed)
        writer.delete("frame")

    def is_warm():
        before = daemon.stats()["requestCount"]
        cycle(0)
        return daemon.stats()["requestCount"] == before

    wait_until(is_warm)
    daemon.pause()
    try:
        for seed in range(50):
            cycle(seed)
    finally:
        daemon.resume()


def test_any_small_value_takes_the_same_path(box):
    client = with_table(box)
    value = {"step": 3, "loss": [0.5], "weights": np.arange(3), "when": np.datetime64("2027")}
    for each in value, range(5), "text":
        client.put("name", each, replace=True, ttl=100)
        assert is_in_table("name", client)
        assert repr(client.get("name")) == repr(each)


def test_more_values_than_descriptors_are_listed_in_order_and_freed(box):
    daemon = box.serve(prefix=["prlimit", "--nofile=400"])
    client, expected = box.client(), [f"{index:05}" for index in range(20_000)]
    for name in reversed(expected):
        client.put(name, name.encode())
    client.put("10000 large", pattern(2 * MiB))
    assert names(client) == sorted([*expected, "10000 large"])
    assert daemon.stats()["bufferCount"] == 20_001
    assert box.used() < 2 * MiB + 400 * len(expected)
    values = [client.get(name) for name in expected]
    for name in names(client):
        client.delete(name)
    assert [bytes(each).decode() for each in values] == expected
    del values
    box.wait_for_used(0)


def test_callers_with_no_table_of_their_own_take_no_descriptor_for_each_value(box):
    daemon = box.serve(prefix=["prlimit", "--nofile=400"])
    # As if the calls were so quick that no round of tidying came between them.
    with daemon.altered("from memlease_server.tables import registry; registry._TIDY_SECONDS = 99"):
        daemon.restart(signal.SIGTERM)
    client = box.client()
    for index in range(300):
        create = pb.CreateBufferRequest(name=f"a{index}", size_bytes=1, data=b"x", publish=True)
        daemon.call("CreateBuffer", create)
        assert client.get_or_create(f"b{index}", lambda index=index: index) == index
    assert len(names(client)) == 600
    daemon.restart(signal.SIGTERM)  # This daemon will free the table.


def test_there_is_one_set_of_names(box):
    client, other, large = with_table(box), box.client(), pattern(2 * MiB)
    client.put("small", b"1")
    other.put("large", large)
    draft = other.create("draft", 1, "cpu")
    for name in "small", "large", "draft":
        for attempt in (client, b"2"), (other, large):
            with pytest.raises(ml.AlreadyExistsError):
                attempt[0].put(name, attempt[1])
    versions = [client.open("small").version]
    for value in large, b"3", b"4", large, b"5":
        versions.append(client.put("small", value, replace=True).version)
        assert bytes(other.get("small")) == bytes(client.get("small")) == bytes(value)
        assert other.open("small").version == versions[-1]
    client.delete("small")
    versions.append(other.put("small", large).version)
    assert versions == sorted(set(versions))
    draft.close()
    assert names(client) == ["large", "small"]


def test_other_languages_read_write_and_delete_by_name_and_by_id(box):
    client, call = with_table(box), box.daemon.call
    client.put("name", np.arange(3, dtype="u1"))
    view = client.get("name")
    got = call("GetBuffer", pb.GetBufferRequest(name="name"))
    (listed,) = list_all(call, name="name")
    assert all(getattr(listed, field.name) == value for field, value in got.buffer.ListFields())
    assert (got.buffer.size_bytes, list(got.layout.arrays[0].shape)) == (3, [3])
    call("WriteBuffer", pb.WriteBufferRequest(id=got.buffer.id, offset_bytes=1, data=b"\7"))
    assert call("ReadBuffer", pb.ReadBufferRequest(name="name")).data == bytes(view) == b"\0\7\2"
    assert is_in_table("name", client)
    call("DeleteBuffer", pb.DeleteBufferRequest(id=got.buffer.id))
    with pytest.raises(ml.NotFoundError):
        client.get("name")
    assert box.cli("rm", KEEPER).returncode == 0
    assert client.list_buffers() == []


def test_a_tables_own_buffers_are_not_values(box):
    client = with_table(box)
    session = client._connector.session()
    table = session.call("OpenTable", pb.OpenTableRequest(size_bytes=1))
    for buffer_id in table.directory_id, table.slab_id:
        for method in "Delete", "Share", "SwapOut", "Publish":
            with pytest.raises(ml.NotFoundError):
                session.call(f"{method}Buffer", getattr(pb, f"{method}BufferRequest")(id=buffer_id))


def test_a_view_outlasts_its_name_and_sees_a_writers_changes(box):
    client, writer = with_table(box, 4096), box.client()
    handle = client.put("name", stamped(1))
    view = client.get("name")
    writer.get("name", writable=True)[:] = 2
    assert stamp_of(view) == stamp_of(handle.view().view("int64")) == 2
    for number in range(100):
        client.put("name", stamped(number), replace=True)
        sweep(client)
    assert stamp_of(view) == 2
    with pytest.raises(ml.NotFoundError, match="deleted or replaced"):
        handle.view()


@pytest.mark.parametrize("size", [4096, MiB])
def test_a_stray_write_reaches_no_later_value(box, size):
    client = with_table(box, size)
    for number in range(1, 5):
        client.put("name", stamped(number, size))
        np.add.at(client.get("name"), [0], 100)
        assert stamp_of(client.get("name")) == number
        client.delete("name")


def test_a_waiting_reader_gets_a_value_that_needed_no_daemon(box):
    client, reader = with_table(box), box.worker()
    reader(open_table)
    before = box.daemon.stats()["requestCount"]
    reader.start(lambda: bytes(ml.get("late", timeout=math.inf)))
    wait_until(lambda: box.daemon.stats()["requestCount"] > before)
    client.put("late", b"here")
    assert reader.result() == b"here"
    wait_until(lambda: is_in_table("late", client))


def test_values_expire_and_end_with_their_lease(box):
    client, creator, killed = with_table(box), with_table(box), box.worker(fresh=True)
    killed(open_table)
    start = time.monotonic()
    client.put("brief", b"x", ttl=0.3)
    client.put("lasting", b"x", ttl=3600)
    creator.put("closed", b"x", persistent=False)
    killed(lambda: ml.put("killed", b"x", persistent=False) and None)
    assert all(is_in_table(name, client) for name in ("lasting", "closed", "killed"))
    assert client.open("closed").state == "resident"  # It goes to the daemon and back.
    creator.close()
    with pytest.raises(ml.NotFoundError):
        client.get("closed")
    killed.kill()
    wait_until(lambda: names(client) == ["lasting"])
    assert time.monotonic() - start >= 0.3
    assert next(b for b in list_all(box.daemon.call) if b.name == "lasting").ttl_seconds > 3500


def test_a_value_is_swapped_on_request_unless_it_is_viewed(box):
    client, reader = with_table(box), box.worker()
    reader(open_table)
    buffer, version = client.put("name", pattern(100)), client.open("name").version
    reader(lambda: hold("view", ml.get("name")))
    with pytest.raises(ml.InUseError, match=f"pid {reader.pid}"):
        buffer.swap_out()
    reader(drop)
    buffer.swap_out()
    assert (buffer.state, client.open("name").version) == ("disk", version)
    assert has_pattern(buffer.view()) and buffer.state == "resident"


def test_a_value_can_be_swapped_out_of_a_full_device(box):
    box.serve(cpu_capacity="32MiB")
    client = with_table(box, MiB)
    buffer, kept = client.put("name", pattern(MiB)), [client.get(KEEPER)]
    while block := client.alloc(MiB // 4, "cpu_shared", failsafe=True):
        kept += [block, client.get("name")]
    kept = [each for each in kept if not isinstance(each, np.ndarray)]
    buffer.swap_out()
    assert buffer.state == "disk"


def test_a_handle_gives_views_for_as_long_as_it_has_one(box):
    client = with_table(box)
    buffer = client.put("name", pattern(100))
    view = buffer.view()
    client.delete("name")
    assert has_pattern(buffer.view()) and has_pattern(view)


def test_calls_that_wait_while_a_value_leaves_its_slot_follow_it(box):
    client, sleeper = with_table(box), box.worker(fresh=True)
    sharer, writer = box.worker(), box.worker()
    client.put("name", b"old")
    sleeper(
        lambda: hold("view", ml.get("name"))
    )  # The daemon grants this view, and must ask for it.
    sleeper.pause()
    before = box.daemon.stats()["requestCount"]
    sharer.start(lambda: ml.open("name").share(everyone=True))
    wait_until(lambda: box.daemon.stats()["requestCount"] >= before + 2)
    with pytest.raises(ml.InUseError, match=f"earlier view in pid {sleeper.pid} "):
        writer(overwrite)
    sharer.result()
    sleeper.resume()
    sleeper(drop)
    writer(overwrite)
    assert client.get("name") == sleeper(lambda: ml.open("name").view().tobytes()) == b"new"


def overwrite():
    ml.get("name", writable=True)[:] = b"new"


@pytest.mark.parametrize("then", ["nothing", "unshare", "crash", "stop"])
def test_a_view_from_before_a_share_misses_no_write(box, then):
    daemon = box.serve(supervise=True)
    client, reader, writer = with_table(box), box.worker(), box.worker()
    reader(open_table)
    client.put("name", b"old")
    reader(lambda: hold("view", ml.get("name")))
    client.open("name").share(everyone=True)
    if then == "unshare":
        client.open("name").share()
    elif then != "nothing":
        daemon.restart(signal.SIGKILL if then == "crash" else signal.SIGTERM)
    sweep(client)
    request = pb.WriteBufferRequest(name="name", data=b"new")
    for write in lambda: writer(overwrite), lambda: call(client, "WriteBuffer", request):
        with pytest.raises(ml.InUseError, match=f"earlier view in pid {reader.pid} "):
            write()
    assert client.get("name") == reader(lambda: bytes(held("view"))) == b"old"
    reader(drop)
    reader(lambda: hold("view", ml.get("name")))
    writer(overwrite)
    assert reader(lambda: bytes(held("view"))) == b"new"


def is_overwritten_by(writer):
    with contextlib.suppress(ml.InUseError):
        return writer(overwrite) is None


@pytest.mark.parametrize("mapped", [False, True], ids=["through the daemon", "through the table"])
@pytest.mark.parametrize("first", ["share", "parent ends"])
def test_a_forked_child_whose_parent_has_ended_misses_no_write(box, mapped, first):
    daemon = box.serve()
    client, parent, writer = with_table(box), box.worker(fresh=True), box.worker()
    go = box.folder / "go"
    client.put("name", b"old")

    def fork():
        if mapped:
            open_table()
        hold("view", ml.get("name"))
        return fork_until(go)

    def share():
        client.open("name").share(everyone=True)

    def readers():
        found = list_all(daemon.call, unnamed=True)
        return {pid for each in found if each.name == "name" for pid in each.reader_pids}

    child = parent(fork)
    try:
        if first == "share":
            share()
        parent.kill()
        wait_until(lambda: not daemon.lease_of(parent.pid))
        sweep(client)
        with pytest.raises(ml.InUseError, match=f"forked child|pid {child} "):
            wait_until(lambda: readers() == {child})
            share()
            writer(overwrite)
    finally:
        go.touch()
    wait_until(lambda: not readers())
    share()
    wait_until(lambda: is_overwritten_by(writer))


@pytest.mark.parametrize("then", ["write", "swap out"])
def test_a_forked_child_that_has_exited_holds_nothing_up(box, then):
    def check():
        open_table()
        ml.put("name", b"old")
        view = ml.get("name")
        if then == "write":
            ml.open("name").share(everyone=True)
        assert in_child(lambda: True) == 0
        del view
        overwrite() if then == "write" else ml.open("name").swap_out()
        ml.delete("name")

    box.serve()
    worker = box.worker(fresh=True)
    # The worker would otherwise notice the exit by itself, sooner or later.
    worker(lambda: setattr(ml._internal.lease.inheritance, "_POLL_SECONDS", 600))
    worker(check)


def test_a_view_whose_sender_has_ended_misses_no_write(box):
    daemon = box.serve()
    client, sender, receiver, writer = with_table(box), box.worker(), box.worker(), box.worker()
    client.put("name", b"old")
    sender(open_table)
    message = sender(lambda: bytes(ForkingPickler.dumps(ml.get("name"))))
    sender.kill()
    wait_until(lambda: not daemon.lease_of(sender.pid))
    client.open("name").share(everyone=True)
    sweep(client)
    with pytest.raises(ml.InUseError, match="earlier view in an unread message "):
        writer(overwrite)
    receiver(lambda: hold("view", ForkingPickler.loads(message)))
    with pytest.raises(ml.InUseError, match=f"earlier view in pid {receiver.pid} "):
        writer(overwrite)
    receiver(drop)
    wait_until(lambda: is_overwritten_by(writer))


def test_a_handle_that_shares_a_value_follows_it_out_of_its_slot(box):
    client, writer = with_table(box), box.worker()
    client.put("name", b"old")
    handle = client.open("name")
    view = handle.view()
    handle.share(everyone=True)
    view = handle.view()
    writer(overwrite)
    assert bytes(view) == b"new"


@pytest.mark.parametrize("quota", [None, "32MiB"])
def test_a_slot_that_a_shared_value_has_left_is_freed(box, quota):
    owner, reader = with_table(box, quota=quota), box.worker()
    reader(open_table)
    owner.put("name", b"old", persistent=False)
    reader(lambda: hold("view", ml.get("name")))
    owner.open("name").share(everyone=True)
    owner.delete(KEEPER)
    owner.close()
    assert reader(lambda: bytes(held("view"))) == b"old"
    reader.kill()
    box.wait_for_used(0)


def test_filled_drafts_give_up_their_descriptors(box):
    daemon, client = box.serve(prefix=["prlimit", "--nofile=1000"]), box.client()
    for index in range(200):
        buffer = client.create(str(index), 100, "cpu")
        buffer.view()[:] = index
        buffer.publish()
    wait_until(lambda: box.used() < 150 * 4096)
    assert [client.get(str(index))[0] for index in range(200)] == list(range(200))
    assert daemon.stats()["bufferCount"] == 200


def test_a_table_that_cannot_grow_goes_on_through_the_daemon(box):
    box.serve(cpu_capacity="16MiB")
    client, count = with_table(box), 0
    while count < 100 or is_in_table(KEEPER, client):
        client.put(f"{count:0200}", b"x")
        count += 1
    assert client.put("more", b"y") and client.get("0" * 200) == b"x"
    client.put("large", pattern(8 * MiB), persistent=False)
    assert len(names(client)) == count + 2
    box.daemon.stop(signal.SIGKILL)  # Deleting so many names through the daemon would be slow.


def test_values_that_do_not_fit_go_to_disk_and_come_back(box):
    daemon, size = box.serve(cpu_capacity="16MiB"), 8192
    client = with_table(box, size)
    for number in range(4000):
        client.put(str(number), stamped(number, size))
    assert 0 < len(daemon.swap_files()) < 400
    assert client.open("0").state == "disk"
    block = client.alloc(12 * MiB, "cpu")
    client.delete("1")
    box.cli("rm", "2")
    del block
    assert all(stamp_of(client.get(str(number))) == number for number in [0, *range(3, 4000)])
    assert len(names(client)) == 3998


def test_a_quota_holds_and_deleting_makes_room(box):
    box.serve(swap_capacity=0)
    box.cli("quota", "blue", "cpu", "16MiB")
    client, count = with_table(box, tenant="blue"), 0
    with pytest.raises(ml.OutOfMemoryError) as caught:
        while True:
            client.put(str(count), stamped(count, 64 << 10), persistent=False)
            count += 1
    assert caught.value.cause == "quota" and 230 < count < 256
    assert box.used() <= 16 * MiB
    for number in range(count):
        client.delete(str(number))
    client.put("large", pattern(14 * MiB), persistent=False)
    client.delete(KEEPER)


def test_a_leases_quota_holds_for_its_own_values(box):
    box.serve(swap_capacity=0)
    with_table(box)
    client = with_table(box, quota="64KiB")
    with pytest.raises(ml.OutOfMemoryError, match="quota"):
        client.put("large", pattern(MiB))
    with pytest.raises(ml.OutOfMemoryError, match="quota"):
        for number in range(100):
            client.put(str(number), stamped(number), persistent=False)


def charged(daemon, worker):
    return daemon.lease_of(worker.pid)["reservedBytes"]


def fill_quota(size):
    """Puts values that end with the lease until it is refused, and gives their number."""
    with pytest.raises(ml.OutOfMemoryError, match=r"\(quota\)"):
        for number in itertools.count():
            ml.put(str(number), stamped(number, size), persistent=False)
    return number


@pytest.mark.operations
def test_a_leases_own_values_take_its_quota_and_no_descriptor_each(box):
    daemon = box.serve(prefix=["prlimit", "--nofile=400"], swap_capacity=0, supervise=True)
    other, worker = with_table(box, 1024), box.worker(fresh=True, quota="cpu=4MiB")
    count = worker(fill_quota, 1024)
    assert 3700 < count <= 4096 and charged(daemon, worker) <= 4 * MiB
    with pytest.raises(ml.OutOfMemoryError, match="quota"):
        worker(lambda: ml.alloc(64 << 10, "cpu_shared"))
    assert daemon.stats()["requestCount"] < count // 4

    before = charged(daemon, worker)
    other.put("other", stamped(1, 1024), persistent=False)
    assert other.open("7").state == "resident"  # It goes to the daemon and back.
    call = daemon.call("GetBuffer", pb.GetBufferRequest(name="8"))
    assert not call.buffer.persistent
    daemon.restart()
    assert box.cli("rm", "9").returncode == 0 and charged(daemon, worker) == before

    worker(lambda: [ml.delete(each.name) for each in ml.list_buffers() if each.name.isdigit()])
    worker(lambda: ml.put("large", pattern(3 * MiB), persistent=False) and ml.delete("large"))
    worker(lambda: ml.put("lasting", stamped(5, 1024)) and None)
    assert worker(fill_quota, 1024) > 3700
    view = other.get("2000")
    worker.kill()
    wait_until(lambda: names(other) == ["lasting", "other"])
    assert (stamp_of(view), stamp_of(other.get("lasting"))) == (2000, 5)
    del view
    wait_until(lambda: box.used() < 2 * MiB)
    assert "lost" not in daemon.log


@pytest.mark.operations
def test_a_leases_own_values_go_to_disk_beyond_its_quota_and_survive_there(box):
    daemon, size = box.serve(supervise=False), 2048
    worker = box.worker(fresh=True, quota="1MiB")

    def put():
        for number in range(800):
            ml.put(str(number), stamped(number, size), persistent=False)

    worker(put)
    assert charged(daemon, worker) <= MiB and daemon.swap_files()
    daemon.restart()
    assert worker(lambda: [stamp_of(ml.get(str(n))) for n in range(800)]) == list(range(800))
    assert charged(daemon, worker) <= MiB
    worker.kill()
    box.wait_for_used(0)


def test_a_forked_child_keeps_what_it_inherited_whatever_its_parent_does(box):
    client, parent = with_table(box, 4096), box.worker(fresh=True)
    go, result = box.folder / "go", box.folder / "result"

    def fork():
        open_table(size=4096)
        ml.put("name", stamped(7))
        value = ml.get("name")
        if not os.fork():
            wait_until(go.exists)
            result.with_suffix(".new").write_text(str(value.tolist() == stamped(7).tolist()))
            result.with_suffix(".new").rename(result)
            os._exit(0)

    def churn():
        for number in range(50):
            client.put("name", stamped(number + 10), replace=True)
            client.put(f"more {number}", stamped(0), replace=True)
            sweep(client)

    parent(fork)
    churn()
    parent.kill()
    churn()
    go.touch()
    wait_until(result.exists)
    assert result.read_text() == "True"


EXITING_PARENT = """
import os, sys
import memlease as ml
from harness.tables import open_table

open_table()
value = ml.get("name")
if os.fork() == 0:
    sys.stdin.read()
    print(bytes(value), flush=True)
    os._exit(0)
"""


def test_a_forked_child_keeps_a_value_after_its_parents_interpreter_has_shut_down(box):
    client, pipe = with_table(box), subprocess.PIPE
    client.put("name", b"old")
    command, env = [sys.executable, "-c", EXITING_PARENT], box.env(PYTHONPATH=":".join(sys.path))
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as parent:
        assert parent.wait() == 0
        wait_until(lambda: not box.daemon.lease_of(parent.pid))
        client.delete("name")
        sweep(client), sweep(client)
        for number in range(3000):
            client.put(str(number), b"new")
        assert parent.communicate()[0] == "b'old'\n"


def test_a_child_uses_the_table_with_a_lease_of_its_own(box):
    def check():
        open_table()
        ml.put("name", b"parent")
        status = in_child(lambda: ml.get("name") == b"parent" and ml.put("child", b"x"))
        return status, bytes(ml.get("child"))

    assert box.worker(fresh=True)(check) == (0, b"x")


def test_a_view_that_was_sent_outlasts_its_name_and_its_sender(box):
    sender, receiver = box.worker(), box.worker()

    def send():
        open_table(size=4096)
        ml.put("name", stamped(5))
        message = bytes(ForkingPickler.dumps(ml.get("name")[3:]))
        for number in range(50):
            ml.put("name", stamped(number + 10), replace=True)
            sweep()
        return message

    message = sender(send)
    assert len(message) < 1000
    assert receiver(lambda: stamp_of(ForkingPickler.loads(message))) == 5


def test_more_clients_than_a_slab_has_pins_for_all_read(box):
    with_table(box).put("name", stamped(3, 96))
    clients = [box.client() for _ in range(70)]
    for client in clients:
        client.get(KEEPER)
    wait_until(lambda: is_in_table(KEEPER, clients[0]))
    assert {stamp_of(view) for view in [client.get("name") for client in clients]} == {3}


# Restarts


@pytest.mark.operations
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGUSR2, signal.SIGTERM])
@pytest.mark.parametrize("stays", [True, False], ids=["with a client", "with none"])
def test_values_survive_a_restart(box, number, stays):
    daemon = box.serve(supervise=True)
    client = with_table(box, 4096)
    for index in range(500):
        client.put(str(index), stamped(index))
    client.delete("0")
    client.put("own", b"x", persistent=False)
    flag, view, version = client.get("1", writable=True), client.get("2"), client.open("3").version
    if not stays:
        del flag, view
        client.close()
    for _ in range(2):
        daemon.restart(number)
        reader = box.client()
        assert len(names(reader)) == 499 + stays
        assert all(stamp_of(reader.get(str(index))) == index for index in range(1, 500))
        assert reader.open("3").version == version
        reader.close()
    if stays:
        flag[:] = -1
        open_table(client, 4096)
        for index in range(2, 500):
            client.put(str(index), stamped(0), replace=True)
        assert (stamp_of(box.client().get("1")), stamp_of(view)) == (-1, 2)
    assert "lost" not in daemon.log


@pytest.mark.operations
def test_a_table_that_is_lost_is_reported_for_any_name_that_it_may_have_had(box, transport):
    daemon = box.serve(supervise=False)
    with with_table(box) as client:
        client.put("name", b"x")
    wait_until(lambda: not daemon.stats()["leases"])
    daemon.restart()
    client = box.client()
    with pytest.raises(ml.DataLossError, match="small values") as caught:
        client.get("name")
    assert isinstance(caught.value, ml.NotFoundError)
    assert "(small values)" in box.cli("ls", "--lost").stdout
    assert client.get_or_create("name", lambda: 1) == 1
    client.delete("(small values)")
    with pytest.raises(ml.NotFoundError) as caught:
        client.get("another")
    assert not isinstance(caught.value, ml.DataLossError)


@pytest.mark.operations
def test_a_client_hands_a_table_back_to_a_daemon_with_no_supervisor(box):
    daemon = box.serve(supervise=False)
    client = with_table(box)
    client.put("name", b"x")
    daemon.restart()
    assert box.client().get("name") == client.get("name") == b"x"


@pytest.mark.operations
def test_a_client_that_slept_through_a_stop_blocks_nobody_and_then_sees_the_truth(box):
    daemon, sleeper = box.serve(), box.worker(fresh=True)
    sleeper(lambda: open_table() or (ml.put("name", b"old") and hold("view", ml.get("name"))))
    sleeper.pause()
    daemon.restart(signal.SIGTERM)
    client = with_table(box)
    assert client.get("name") == b"old"
    client.put("name", b"new", replace=True)
    sleeper.resume()
    assert sleeper(lambda: (bytes(held("view")), bytes(ml.get("name")))) == (b"old", b"new")
    sleeper(lambda: ml.put("name", b"newer", replace=True) and None)
    assert client.get("name") == b"newer"


@pytest.mark.operations
def test_a_stopped_client_that_has_the_only_copy_of_a_table_blocks_nobody(box):
    daemon, sleeper = box.serve(supervise=False), box.worker(fresh=True)
    sleeper(lambda: open_table() or ([ml.put(name, b"old") for name in "abc"] and None))
    sleeper.pause()
    daemon.restart()
    client = box.client()
    with pytest.raises(ml.DataLossError):
        client.get("a")
    for name in "bc":
        client.put(name, b"new", replace=True)
    client.delete("c")
    assert names(client) == ["b"]
    sleeper.resume()
    wait_until(lambda: names(client) == ["a", "b"])
    assert (client.get("a"), client.get("b")) == (b"old", b"new")
    assert not daemon.stats()["lostBufferCount"]


@pytest.mark.operations
def test_rm_all_also_deletes_the_values_whose_names_only_a_stopped_client_has(box):
    daemon, sleeper = box.serve(supervise=False), box.worker(fresh=True)
    sleeper(lambda: open_table() or ([ml.put(name, b"old") for name in "abc"] and None))
    sleeper(lambda: hold("view", ml.get("a")))
    sleeper.pause()
    daemon.restart()
    assert "deleted 0 buffers" in box.cli("rm", "--match", "*values*").stdout
    assert "(small values)" in box.cli("rm", "--all").stdout
    sleeper.resume()
    assert sleeper(lambda: (len(ml.list_buffers()), bytes(held("view")))) == (0, b"old")
    with pytest.raises(ml.NotFoundError) as caught:
        sleeper(ml.get, "b")
    assert not isinstance(caught.value, ml.DataLossError)
    sleeper(lambda: ml.put("new", b"new") and None)
    assert box.client().get("new") == b"new"
    sleeper(lambda: drop("view") or ml.delete("new"))
    box.wait_for_used(0)
