"""Names: `put`, `get`, `get_or_create`, `create`, `open`, `delete` and `list_buffers`."""

import math
import signal
import sys
import time

import cloudpickle
import numpy as np
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.box import CAPACITY
from harness.inside import drop, fill, has_pattern, held, hold, on_host, pattern

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import this file.


def start_waiting(box, worker, function):
    """Returns once the daemon has the worker's request."""
    before = box.daemon.stats()["requestCount"]
    worker.start(function)
    wait_until(lambda: box.daemon.stats()["requestCount"] > before, "the request to arrive")
    return worker


def overwrite(array, seed):
    """Returns once other processes can see it."""
    fill(array, seed)
    if not isinstance(array, np.ndarray):
        array.device.synchronize()


def names(client):
    return [buffer.name for buffer in client.list_buffers()]


@pytest.mark.gpu_first
def test_a_value_outlives_its_creator_and_is_charged_once(box, device, transport):
    first, second = box.worker(), box.worker()
    second(lambda: ml.put("weights", pattern(4 * MiB), device=device) and None)
    second(lambda: ml._internal.default.connected().close())
    assert box.used() == 4 * MiB

    address = box.daemon.address
    second(lambda: ml.connect(address, transport=transport, quota=0) and None)
    for reader in first, second:
        reader(lambda: hold("weights", ml.get("weights")))
        assert reader(lambda: has_pattern(held("weights")))
        assert box.daemon.lease_of(reader.pid)["reservedBytes"] == 0
    assert box.used() == 4 * MiB


@pytest.mark.gpu_first
def test_put_copies_and_get_does_not(box, device, transport):
    owner, reader = box.worker(), box.worker()

    def put_and_scribble():
        array = fill(ml.empty(MiB, "uint8", device))
        buffer = ml.put("state", array)
        fill(array, seed=1)
        return buffer.name, buffer.size, buffer.device, buffer.state

    assert owner(put_and_scribble) == ("state", MiB, device, "resident")
    reader(lambda: hold("state", ml.get("state")))
    assert reader(lambda: has_pattern(held("state")))
    owner(lambda: overwrite(ml.get("state", writable=True), seed=2))
    assert reader(lambda: has_pattern(held("state"), seed=2))


def test_get_waits_for_the_name_to_be_published(box, device, transport):
    creator, reader = box.worker(), box.worker()
    start_waiting(box, reader, lambda: has_pattern(ml.get("late", timeout=math.inf)))
    creator(lambda: hold("draft", ml.create("late", "1MiB", device)))
    creator(lambda: fill(held("draft").view()).size)
    assert not reader.done
    creator(lambda: held("draft").publish())
    assert reader.result()


def test_get_gives_up_after_its_timeout(box, transport):
    client, start = box.client(), time.monotonic()
    with pytest.raises(ml.NotFoundError, match="'never'"):
        client.get("never", timeout=0.1)
    assert time.monotonic() - start >= 0.1


def test_ctrl_c_interrupts_a_wait_and_the_client_goes_on(box, transport):
    worker = box.worker()
    worker(lambda: signal.signal(signal.SIGINT, signal.default_int_handler) and None)

    def wait():
        with pytest.raises(KeyboardInterrupt):
            ml.get("late", timeout=math.inf)

    start_waiting(box, worker, wait).process.send_signal(signal.SIGINT)
    worker.result()
    box.client().put("late", b"here")
    assert worker(lambda: bytes(ml.get("late"))) == b"here"
    worker(ml.delete, "late")
    box.wait_for_used(0)


def test_a_missing_name_is_not_found_and_a_taken_one_exists(box, transport):
    client = box.client()
    for call in client.get, client.open, client.delete:
        with pytest.raises(ml.NotFoundError, match="'name'"):
            call("name")
    client.put("name", b"first")
    for call in lambda: client.put("name", b"second"), lambda: client.create("name", 1, "cpu"):
        with pytest.raises(ml.AlreadyExistsError, match="'name'"):
            call()
    assert client.get("name") == b"first"


def test_expiry_is_a_delete(box, device):
    worker, client = box.worker(), box.client()

    def put_and_view():
        ml.put("lasting", b"x", ttl=3600)
        hold("view", ml.put("brief", pattern(2 * MiB), device=device, ttl=0.5).view())

    worker(lambda: ml.empty(0, "uint8", device).size)  # The import should not eat into the ttl.
    start = time.monotonic()
    worker(put_and_view)
    wait_until(lambda: names(client) == ["lasting"])
    assert time.monotonic() - start >= 0.5
    worker(ml.delete, "lasting")
    assert worker(lambda: has_pattern(held("view")))
    box.wait_for_used(2 * MiB)
    worker(drop)
    box.wait_for_used(0)


def test_a_replacement_does_not_inherit_the_ttl(box):
    client = box.client()
    client.put("name", b"old", ttl=0.1)
    client.put("name", b"new", replace=True)
    client.put("clock", b"", ttl=0.15)
    wait_until(lambda: "clock" not in names(client))
    assert client.get("name") == b"new"


def test_a_reader_never_sees_a_gap_or_a_mix_while_a_name_is_replaced(box, device, transport):
    writer, reader, rounds = box.worker(), box.worker(), 20

    def write(version):
        value = {key: np.full(100_000, version, "uint8") for key in "ab"}
        ml.put("model", value, device=device, replace=True)

    def read():
        seen = [0]
        while seen[-1] < rounds:
            value = ml.get("model")
            (version,) = np.unique([on_host(array) for array in value.values()])
            seen.append(version)
        return seen

    writer(write, 0)
    start_waiting(box, reader, read)
    writer(lambda: [write(version + 1) for version in range(rounds)])
    seen = reader.result()
    assert seen == sorted(seen)


def test_replace_needs_room_for_both_and_else_changes_nothing(box, device):
    size = CAPACITY // 2 + 2 * MiB

    def check():
        view = ml.put("large", np.ones(size, "uint8"), device=device).view()
        with pytest.raises(ml.OutOfMemoryError):
            ml.put("large", np.zeros(size, "uint8"), device=device, replace=True)
        return on_host(view[-1:]).all() and on_host(ml.get("large")[:1]).all()

    assert box.worker()(check)
    assert box.used() == size


def test_a_name_that_is_not_persistent_ends_with_its_creators_lease(box, transport):
    creator, reader = box.client(), box.client()
    creator.put("batch", pattern(MiB), persistent=False)
    view = reader.get("batch")
    creator.close()
    assert names(reader) == []
    assert has_pattern(view)
    assert box.used() == MiB
    del view
    box.wait_for_used(0)


def test_each_tenant_has_its_own_names(box, transport):
    red, blue, plain = box.client(tenant="red"), box.client(tenant="blue"), box.client()
    red.put("name", b"red", persistent=False)
    blue.put("name", b"blue", persistent=False)
    assert (red.get("name"), box.client(tenant="blue").get("name")) == (b"red", b"blue")
    assert names(plain) == []
    with pytest.raises(ml.NotFoundError):
        plain.delete("name")
    red.delete("name")
    assert names(blue) == ["name"]


def test_any_text_is_a_name_and_never_a_path(box, transport):
    client = box.client()
    odd = ["../../escape", "/", ".", "a\0b", "a\nb\x1b[2J", " ", "é" * 127 + "x", "x" * 255]
    for name in odd:
        client.put(name, name.encode())
    assert names(client) == sorted(odd)
    assert [client.get(name) for name in odd] == [name.encode() for name in odd]


def test_bad_arguments_publish_nothing(box):
    client = box.client()
    for name in "", "x" * 256, "é" * 128, "\ud800":
        for call in client.get, client.open, client.delete, lambda name: client.put(name, b""):
            with pytest.raises(ValueError, match="name"):
                call(name)
    for call, text in [
        (lambda: client.put("name", b"", ttl=-1), "ttl"),
        (lambda: client.put("name", b"", ttl=math.nan), "ttl"),
        (lambda: client.put("name", b"", ipc="smoke"), "ipc"),
        (lambda: client.put("name", b"", device="tpu0"), "device"),
        (lambda: client.create("name", -1, "cpu"), "size"),
        (lambda: client.get("name", timeout=-1), "timeout"),
        (lambda: client.get("name", like="jax"), "like"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
    assert names(client) == []
    assert box.used() == 0


def test_a_long_list_comes_whole_and_in_order(box, transport):
    client = box.client()
    expected = [f"{index:04}".ljust(255, "x") for index in range(5010)]
    with ml.Client(box.daemon.address) as local:
        for name in reversed(expected):
            local.put(name, b"", persistent=False)
        assert names(client) == expected


def test_a_layout_may_be_larger_than_a_packet(box, transport):
    client = box.client()
    value = {f"{index}".rjust(200, "k"): np.full(2, index) for index in range(2000)}
    client.put("many", value)
    got = client.get("many")
    assert list(got) == list(value)
    assert np.array_equal(list(got.values()), list(value.values()))


# create, publish, open and close


@pytest.mark.gpu_first
def test_a_created_buffer_is_zero_and_private_until_it_is_published(box, device, transport):
    creator, other = box.worker(), box.worker()
    creator(lambda: ml.put("dirty", pattern(2 * MiB), device=device) and ml.delete("dirty"))
    creator(lambda: hold("draft", ml.create("name", 2 * MiB, device)))
    assert not creator(lambda: on_host(held("draft").view()).any())

    assert other(ml.list_buffers) == []
    for call in ml.get, ml.open, ml.delete:
        with pytest.raises(ml.NotFoundError, match="not published yet"):
            other(call, "name")
    with pytest.raises(ml.AlreadyExistsError, match="being created"):
        other(ml.put, "name", b"")

    creator(lambda: fill(held("draft").view()).size)
    creator(lambda: [held("draft").publish(), held("draft").publish(), held("draft").close()])
    assert other(lambda: has_pattern(ml.open("name").view()))
    other(lambda: overwrite(ml.open("name", writable=True).view(), seed=1))
    assert creator(lambda: has_pattern(ml.get("name"), seed=1))


def test_a_view_is_flat_bytes_and_writable_only_if_opened_so(box):
    client = box.client()
    array = np.arange(6.0).reshape(2, 3)
    view = client.put("name", array).view()
    assert (view.dtype, view.shape, view.tobytes()) == (np.uint8, (48,), array.tobytes())
    assert not view.flags.writeable
    assert not client.open("name").view().flags.writeable
    assert client.open("name", writable=True).view().flags.writeable


def test_closing_a_draft_frees_its_name_and_its_memory(box, device):
    def check():
        with pytest.raises(KeyError), ml.create("name", MiB, device) as draft:
            fill(draft.view())
            raise KeyError
        draft.close()
        for use in draft.view, draft.publish:
            with pytest.raises(ValueError, match="closed"):
                use()
        ml.create("name", MiB, device).close()

    box.worker()(check)
    box.wait_for_used(0)


def test_a_handle_means_one_buffer_and_not_whatever_has_its_name(box):
    client = box.client()
    old = client.put("name", b"old")
    client.put("name", b"new", replace=True)
    with pytest.raises(ml.NotFoundError, match="deleted or replaced"):
        old.view()


def test_a_mapped_buffer_gives_views_with_no_message(box, device, transport):
    worker = box.worker()
    worker(lambda: hold("buffer", ml.put("name", pattern(MiB), device=device)))
    worker(lambda: held("buffer").view().size)
    before = box.daemon.stats()["requestCount"]
    assert worker(lambda: all(has_pattern(held("buffer").view()) for _ in range(3)))
    assert box.daemon.stats()["requestCount"] == before


def test_a_view_holds_a_buffer_in_place_and_a_handle_does_not(box, device):
    owner, reader = box.worker(), box.worker()
    owner(lambda: hold("buffer", ml.put("name", pattern(2 * MiB), device=device)))
    reader(lambda: hold("view", ml.get("name")))
    with pytest.raises(ml.InUseError):
        owner(lambda: held("buffer").swap_out())
    reader(drop)
    owner(lambda: held("buffer").swap_out())
    assert owner(lambda: held("buffer").state) == ("disk" if device == "cpu" else "pinned_host")
    assert reader(lambda: has_pattern(ml.get("name")))
    assert owner(lambda: held("buffer").state) == "resident"


# get_or_create


def test_one_of_many_callers_runs_the_factory(box, device, transport):
    calls, go = box.folder / "calls", box.folder / "go"

    def factory():
        with calls.open("a") as file:
            file.write("x")
        wait_until(go.exists)
        return pattern(2 * MiB)

    def attach():
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(4) as threads:
            futures = [
                threads.submit(ml.get_or_create, "name", factory, device=device) for _ in range(4)
            ]
        return all(has_pattern(future.result()) for future in futures)

    workers = [box.worker(), box.worker()]
    before = box.daemon.stats()["requestCount"]
    for worker in workers:
        worker.start(attach)
    wait_until(lambda: box.daemon.stats()["requestCount"] >= before + 8)
    go.touch()
    assert [worker.result() for worker in workers] == [True, True]
    assert calls.read_text() == "x"
    assert box.used() == 2 * MiB


@pytest.mark.parametrize("ending", ["raises", "returns what cannot be shared", "is killed"])
def test_a_waiter_takes_over_when_the_factorys_caller(box, transport, ending):
    waiter, first = box.worker(), box.worker(fresh=ending == "is killed")
    entered, go = box.folder / "entered", box.folder / "go"

    def factory():
        entered.touch()
        wait_until(go.exists)
        if ending == "raises":
            raise TypeError("no weights")
        return lambda: "it does not pickle"

    first.start(ml.get_or_create, "name", factory)
    wait_until(entered.exists)
    start_waiting(box, waiter, lambda: bytes(ml.get_or_create("name", lambda: b"second")))
    assert not waiter.done
    if ending == "is killed":
        first.kill()
    else:
        go.touch()
        with pytest.raises(TypeError):
            first.result()
    assert waiter.result() == b"second"


def test_what_a_factory_made_can_end_with_its_lease(box):
    first, second = box.client(), box.client()
    first.get_or_create("name", lambda: b"first", persistent=False)
    value = second.get_or_create("name", pytest.fail, persistent=False)
    first.close()
    wait_until(lambda: not second.list_buffers())
    assert value == b"first"


def test_get_or_create_waits_for_a_draft_only_as_long_as_it_is_told(box):
    draft, client = box.client().create("name", 1, "cpu"), box.client()
    with pytest.raises(ml.NotFoundError, match="not published yet"):
        client.get_or_create("name", pytest.fail, timeout=0.05)
    draft.publish()
    assert client.get_or_create("name", pytest.fail) == b"\0"
