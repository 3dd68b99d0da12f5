"""Small values survive the loss of their directory wherever other buffers would."""

import shutil
import signal
from multiprocessing.reduction import ForkingPickler

import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import held, hold, pattern
from harness.tables import KEEPER, call, is_in_table, open_table, stamp_of, stamped
from memlease.v1 import memory_pb2 as pb
from memlease_common.wire import list_all

pytestmark = pytest.mark.operations

SIZE, COUNT = 1024, 600


def put_values(client):
    open_table(client, SIZE)
    for number in range(COUNT):
        client.put(str(number), stamped(number, SIZE))
    client.delete(KEEPER)


def evict_everything(client):
    """Fills the host until every small value is on disk, and then leaves it empty."""
    blocks = []
    for size in MiB, 4096:
        with pytest.raises(ml.OutOfMemoryError):
            while True:
                blocks.append(client.create(f"block {len(blocks)}", size, "cpu"))
                blocks.append(blocks[-1].view())
    while blocks:
        blocks.pop()
        blocks.pop().close()
    assert {each.state for each in client.list_buffers()} == {"disk"}


def close(daemon, client):
    client.close()
    wait_until(lambda: not daemon.stats()["leases"])


def stamps(client):
    return {each.name: stamp_of(client.get(each.name)) for each in client.list_buffers()}


def listed(daemon):
    return {each.name for each in list_all(daemon.call)}


def all_but(*gone):
    return {str(number): number for number in range(COUNT) if number not in gone}


def test_evicted_values_survive_and_changed_ones_do_not_come_back(box):
    daemon = box.serve(cpu_capacity="16MiB", supervise=True)
    put_values(client := box.client())
    client.put("brief", stamped(0, SIZE), persistent=False)
    evict_everything(client)
    version = client.open("5").version
    client.delete("1")
    client.put("2", stamped(-2, 64), replace=True)  # It is only in memory, and is lost.
    client.put("3", stamped(-3, 2 * MiB), replace=True).swap_out()
    assert client.open("4").state == "disk"  # It goes to the daemon and back.
    client.delete("4")
    close(daemon, client)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert listed(daemon) == all_but(1, 2, 4).keys()

    # The machine crashes when a deletion has reached a footer, and has not reached the catalogue.
    old = {file: file.read_bytes() for file in daemon.swap_dir.glob("catalogue-*")}
    daemon.call("DeleteBuffer", pb.DeleteBufferRequest(name="6"))
    daemon.stop(signal.SIGKILL)
    shutil.rmtree(daemon.address)
    for file, data in old.items():
        file.write_bytes(data)
    daemon.start()
    assert old and listed(daemon) == all_but(1, 2, 4, 6).keys()

    daemon.stop(signal.SIGKILL)
    for file in old:
        file.unlink()
    daemon.start()
    client = box.client()
    assert client.open("5").version == version
    assert stamps(client) == all_but(1, 2, 4, 6) | {"3": -3}


def test_what_a_stop_saved_survives_a_kill_and_then_needs_no_daemon(box):
    daemon = box.serve()
    put_values(client := box.client())
    close(daemon, client)
    daemon.restart(signal.SIGTERM)
    daemon.call("DeleteBuffer", pb.DeleteBufferRequest(name="1"))
    daemon.restart()
    client = box.client()
    assert stamps(client) == all_but(1)
    assert not daemon.stats()["lostBufferCount"]

    wait_until(lambda: not daemon.swap_files())
    assert is_in_table("2", client)
    daemon.pause()
    try:
        client.delete("2")
    finally:
        daemon.resume()
    daemon.restart()
    assert stamps(box.client()) == all_but(1, 2)


def test_damaged_names_on_disk_are_reported_and_spare_the_other_slabs(box):
    daemon = box.serve(cpu_capacity="16MiB")
    put_values(client := box.client())
    evict_everything(client)
    close(daemon, client)
    daemon.stop(signal.SIGKILL)
    names = next(each for each in daemon.swap_files() if b"NAMES" in each.read_bytes())
    with names.open("r+b") as file:
        file.seek(4096)
        file.write(b"damage")
    daemon.start()
    found = stamps(client := box.client())
    assert COUNT // 2 < len(found) < COUNT and found.items() <= all_but().items()
    with pytest.raises(ml.DataLossError):
        client.get(min(all_but().keys() - found.keys()))


def view_values(*names):
    wait_until(lambda: ml.get("0") is not None and is_in_table("0"))
    hold("views", [ml.get(name) for name in names])


def replace_directory(client):
    def directory_id():
        return call(client, "OpenTable", pb.OpenTableRequest()).directory_id

    first = directory_id()
    while directory_id() == first:
        for _ in range(500):
            client.put("churn", b"", replace=True)
    client.delete("churn")


def test_viewed_values_survive_though_no_viewer_has_the_directory(box):
    daemon = box.serve(supervise=False)
    put_values(client := box.client())
    idle, stopped, receiver = box.worker(), box.worker(), box.worker()
    idle(view_values, "1", "2", "3")
    stopped(view_values, "300", "301")
    idle(lambda: hold("writable", ml.get("4", writable=True)))
    message = bytes(ForkingPickler.dumps(client.get("500")))
    receiver(lambda: hold("view", ForkingPickler.loads(message)))
    stopped.pause()
    replace_directory(client)
    for name in "2", "301":
        client.delete(name)
    client.put("3", stamped(-3, SIZE), replace=True)
    client.close()
    wait_until(lambda: len(daemon.stats()["leases"]) == 3)
    daemon.restart()
    assert idle(lambda: stamp_of(ml.get("1"))) == 1
    stopped.resume()
    stopped(lambda: len(ml.list_buffers()))  # It has now handed its slab back.
    client = box.client()
    assert stamps(client) == {"1": 1, "4": 4, "300": 300, "500": 500}
    open_table(client, SIZE)
    for number in range(COUNT):
        client.put(f"new {number}", stamped(0, SIZE))
    assert idle(lambda: [stamp_of(view) for view in held("views")]) == [1, 2, 3]


def test_values_on_disk_are_served_while_a_stopped_client_has_the_directory(box):
    daemon = box.serve(cpu_capacity="16MiB", supervise=False)
    put_values(client := box.client())
    evict_everything(client)
    close(daemon, client)
    sleeper = box.worker(fresh=True)
    sleeper(lambda: open_table() or ([ml.put(name, stamped(-1, 96)) for name in "ab"] and None))
    sleeper(lambda: ml.delete(KEEPER))
    sleeper.pause()
    daemon.restart()
    client = box.client()
    assert stamp_of(client.get("0")) == 0
    client.delete("1")
    client.put("b", pattern(10), replace=True)
    client.delete("b")
    daemon.stop(signal.SIGKILL)  # The next daemon must know of these changes too.
    daemon.start()
    sleeper.resume()
    wait_until(lambda: "a" in listed(daemon))
    assert stamps(client) == all_but(1) | {"a": -1}


def test_a_changed_expiry_outlasts_the_directory(box):
    daemon = box.serve(cpu_capacity="16MiB", supervise=True)
    put_values(client := box.client())
    client.put("kept", stamped(-1, SIZE), ttl=3600)
    evict_everything(client)
    for name, time in ("kept", "never"), ("1", "0"), ("2", "2h"):
        assert box.cli("expire", name, time).returncode == 0
    wait_until(lambda: "1" not in listed(daemon))
    close(daemon, client)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert [each.name for each in list_all(daemon.call) if each.HasField("ttl_seconds")] == ["2"]
    assert stamps(box.client()) == all_but(1) | {"kept": -1}


def test_a_refusal_names_a_tenants_small_values_as_one_holder(box):
    box.serve(cpu_capacity="16MiB")
    put_values(client := box.client())
    with pytest.raises(ml.OutOfMemoryError) as refusal:
        client.alloc("17MiB", "cpu")
    (holder,) = refusal.value.holders
    assert holder.buffer == "(small values)" and holder.size_bytes > SIZE * COUNT
