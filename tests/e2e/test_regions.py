"""Regions sleep and wake at the same addresses."""

import contextlib
import gc
import os
import random
import signal
import subprocess
import threading
from unittest import mock

import psutil
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import drop, fill, has_pattern, held, hold, in_child, on_host
from harness.worker import WorkerDied


def region():
    return ml.region("model")


def load(device, *sizes):
    with ml.region("model", device):
        hold("arrays", [fill(ml.empty(size, "uint8", device), size) for size in sizes])


def intact():
    return all(has_pattern(array, array.size) for array in held("arrays"))


def state():
    return region().state


def tier_of(device):
    return "disk" if device == "cpu" else "pinned_host"


@pytest.mark.parametrize(("given", "expected"), [("", "0"), ("0", "0"), ("1", "1")])
def test_nccl_registers_no_graphs_buffers_unless_the_user_insists(box, given, expected):
    def check():
        with mock.patch("logging.Logger.warning") as warning:
            ml.region("model", "gpu0")
        return subprocess.check_output(["printenv", "NCCL_GRAPH_REGISTER"]), warning.called

    worker = box.worker(env={"NCCL_GRAPH_REGISTER": given})
    assert worker(check) == (f"{expected}\n".encode(), expected == "1")


def test_sleep_frees_the_device_and_wake_restores_every_array(box, device, transport):
    sizes = [1, 5000, 20 * MiB + 3, 77, 9 * MiB]
    worker = box.worker()
    worker(load, device, *sizes)
    used = box.used()

    for _ in range(2):
        worker(lambda: region().sleep() or region().sleep())
        lease = box.daemon.lease_of(worker.pid)
        assert (box.used(), lease["reservedBytes"], lease["liveBytes"]) == (0, 0, 0)
        assert box.daemon.pool_stats(device)["swappedBytes"] >= sum(sizes)
        assert lease["diskBytes" if device == "cpu" else "pinnedHostBytes"] >= sum(sizes)

        assert worker(lambda: region().wake() or region().wake() or intact())
        assert box.used() <= used
        assert box.daemon.lease_of(worker.pid)["liveBytes"] == sum(sizes)
        wait_until(lambda: not box.daemon.pool_stats(device)["swappedBytes"])

    worker(drop)
    worker(ml.release_all)
    assert box.used() == 0


def test_only_live_blocks_are_copied(box, device):
    worker = box.worker()
    worker(load, device, *range(MiB // 4, MiB // 4 + 200))
    worker(lambda: hold("arrays", held("arrays")[::4]) or region().sleep())
    assert box.daemon.pool_stats(device)["swappedBytes"] < 50 * (MiB // 4 + 3 * 4096)
    worker(lambda: hold("arrays", held("arrays")[1:]))  # One is freed while it sleeps.
    assert worker(lambda: region().wake() or intact())


def test_a_region_that_was_emptied_in_its_sleep_wakes_with_no_memory(box, device):
    worker = box.worker()
    worker(load, device, 30 * MiB)
    worker(lambda: region().sleep() or drop() or region().wake())
    assert box.used() == 0
    wait_until(lambda: not box.daemon.pool_stats(device)["swappedBytes"])
    assert worker(lambda: load(device, MiB) or intact())


def test_a_region_moves_after_the_main_thread_has_returned(box, capfd):
    def serve_on():
        threading.main_thread().join()
        region().sleep()
        region().wake()
        print(intact())

    worker = box.worker(fresh=True)
    worker(load, "cpu", 20 * MiB)
    worker(lambda: threading.Thread(target=serve_on).start())
    assert worker.exit() == 0
    assert capfd.readouterr() == ("True\n", "")


def test_ctrl_c_at_any_moment_of_a_turn_leaves_it_movable(box):
    def run():
        armed, chance = [], random.Random(0)

        def interrupt(*_):
            if armed and armed.pop():
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        load("cpu", MiB)
        region().park()
        for _ in range(200):
            with contextlib.suppress(KeyboardInterrupt):
                armed.append(signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 2e-3)))
                with region().awake():
                    pass
                armed.clear()
            armed.clear()
        gc.collect()
        wait_until(lambda: state() == "parked")

    owner = box.worker(fresh=True)
    owner(run)
    assert box.worker()(lambda: ml.alloc(128 * MiB, "cpu").size)


def test_a_wake_does_not_wait_behind_a_more_patient_thread(box):
    client, hog = box.client(), box.client()
    with client.region("model", "cpu") as model:
        array = fill(client.empty(80 * MiB, "uint8", "cpu"))
    model.sleep()
    block = hog.alloc(80 * MiB, "cpu")
    patient = threading.Thread(target=model.wake, kwargs={"timeout": 60})
    patient.start()
    wait_until(lambda: model._sleep.waits_for_memory)
    with pytest.raises(ml.InUseError, match="another thread"):
        model.wake()
    block.free()
    patient.join()
    assert has_pattern(array)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.standin
def test_a_signal_in_the_middle_of_the_daemons_copy(box, number):
    worker = box.worker(fresh=True)
    worker(load, "gpu0", 8 * MiB)
    with box.gpus.stall("cuMemcpyAsync", pid=box.daemon.pid) as stall:
        worker.start(lambda: region().sleep())
        stall.wait_until_entered()
        worker.process.send_signal(number)
        with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else WorkerDied):
            worker.result()
    wait_until(lambda: box.daemon.used("pinned_host") == 0)
    assert number == signal.SIGKILL or worker(lambda: state() == "awake" and intact())


def test_a_region_of_more_segments_than_one_message_has_descriptors(box):
    box.serve(gpu_capacity="256MiB")
    worker = box.worker()
    worker(load, "gpu0", 100 * MiB, 101 * MiB)
    assert worker(lambda: region().sleep() or region().wake() or intact())


@pytest.mark.alone
def test_the_system_gets_a_sleeping_regions_memory(box, device):
    def resident():
        import psutil

        return psutil.Process().memory_info().rss

    box.serve()
    worker = box.worker()
    measure = (lambda: worker(resident)) if device == "cpu" else lambda: box.gpus.used_bytes(0)
    worker(load, device, 100 * MiB)
    before = measure()
    worker(lambda: region().sleep())
    assert before - measure() >= 95 * MiB


def test_any_sequence_of_calls_matches_a_model(box, device):
    def run():
        chance, expected, asleep = random.Random(0), "pattern", False
        load(device, 3 * MiB, 100)
        for _ in range(60):
            step = chance.choice(["sleep", "discard", "wake", "park", "awake", "refill"])
            if step in ("sleep", "discard"):
                region().sleep(discard=step == "discard")
                expected, asleep = "zeros" if step == "discard" else expected, True
            elif step == "park":
                region().park()
                assert state() == ("asleep" if asleep else "parked")
            else:
                before, asleep = state(), False
                with region() if step == "wake" else region().awake():
                    zeros = not any(on_host(array).any() for array in held("arrays"))
                    assert (intact(), zeros) == (expected == "pattern", expected == "zeros")
                    if step == "refill":
                        expected = [fill(each, each.size) for each in held("arrays")] and "pattern"
                assert state() == ("awake" if step == "wake" or before == "awake" else "parked")

    box.worker()(run)


def test_the_innermost_region_of_the_device_wins_and_threads_inherit_nothing(box):
    def run():
        outer, inner, gpu = ml.region("a", "cpu"), ml.region("b", "cpu"), ml.region("c", "gpu0")
        ml.alloc(1, "cpu")  # The ordinary heap is warm.
        blocks = {}
        with outer, inner, gpu:
            blocks["inner"], blocks["gpu"] = ml.alloc(1, "cpu"), ml.alloc(2, "gpu0")
            blocks["shared"] = ml.alloc(4, "cpu_shared")
            thread = threading.Thread(target=lambda: blocks.update(thread=ml.alloc(8, "cpu")))
            thread.start()
            thread.join()
        with outer:
            blocks["outer"] = ml.alloc(16, device="cpu")
        blocks["after"] = ml.alloc(32, "cpu")
        live = []
        for each in inner, gpu, outer:
            each.sleep()
            live.append(ml.stats()["leases"][0]["liveBytes"])
        return live, ml.region("a") is outer

    assert box.worker()(run) == ([62, 60, 44], True)


def test_it_cannot_sleep_or_be_parked_while_any_thread_is_inside(box):
    client = box.client()
    model = client.region("model", "cpu")
    for scope in model, model.awake():
        with scope:
            failures = []

            def try_both(failures=failures):
                for call in model.sleep, model.park:
                    with pytest.raises(ml.InUseError, match="inside"):
                        call()
                    failures.append(call)

            thread = threading.Thread(target=try_both)
            thread.start()
            thread.join()
            try_both()
            assert len(failures) == 4
    model.sleep()
    assert model.state == "asleep"


def test_bad_arguments(box):
    def run():
        ml.region("model", "cpu")
        for arguments in ("model", "gpu0"), ("other", "cpu_shared"), ("", "cpu"):
            with pytest.raises(ValueError):
                ml.region(*arguments)

    box.worker()(run)


def test_touching_a_sleeping_region_faults(box):
    worker = box.worker(fresh=True)
    worker(load, "cpu", MiB)
    with pytest.raises(WorkerDied, match=str(-signal.SIGSEGV)):
        worker(lambda: region().sleep() or intact())


def test_a_wake_that_finds_no_room_can_be_tried_again(box, device):
    worker, hog = box.worker(), box.worker()
    worker(load, device, 80 * MiB)
    worker(lambda: region().sleep())
    hog(lambda: hold("half", ml.alloc(64 * MiB, device)))
    for attempt in lambda: region().wake(), lambda: region().awake().__enter__():
        with pytest.raises(ml.OutOfMemoryError):
            worker(attempt)
        assert (worker(state), box.used()) == ("asleep", 64 * MiB)
    hog(drop)
    assert worker(lambda: region().wake() or intact())


def test_a_sleep_that_finds_no_tier_changes_nothing(box, device):
    box.serve(pinned_capacity=0, swap_capacity=0)
    worker, other = box.worker(), box.worker()
    worker(load, device, 80 * MiB)
    with pytest.raises(ml.OutOfMemoryError) as caught:
        worker(lambda: region().sleep())
    assert caught.value.cause == "tier"
    worker(lambda: region().park())
    with pytest.raises(ml.OutOfMemoryError, match="no tier has room"):
        other(ml.alloc, 80 * MiB, device)
    assert worker(lambda: (state(), intact())) == ("parked", True)


def test_a_damaged_copy_is_an_error_and_the_region_can_be_discarded(box):
    client, files = box.client(), box.daemon.swap_files
    wait_until(lambda: not files())
    with client.region("model", "cpu") as model:
        array = fill(client.empty(9 * MiB, "uint8", "cpu"))
    model.sleep()
    os.truncate(*files(), 5 * MiB)
    with pytest.raises(ml.DataLossError):
        model.wake()
    assert model.state == "asleep"
    box.wait_for_used(0)
    model.sleep(discard=True)
    model.wake()
    assert not array.any()


def test_a_parked_region_moves_only_when_the_room_is_needed(box, device, transport):
    owner, other = box.worker(), box.worker()
    owner(load, device, 80 * MiB)
    with pytest.raises(ml.OutOfMemoryError):
        other(ml.alloc, 60 * MiB, device)
    owner(lambda: region().park())
    other(lambda: ml.alloc(40 * MiB, device).free())
    assert owner(state) == "parked"

    other(lambda: ml.alloc(60 * MiB, device).free())
    assert owner(state) == "asleep"
    assert box.daemon.used(tier_of(device)) >= 80 * MiB

    def use():
        with region().awake():
            return intact()

    assert owner(use)
    assert owner(state) == "parked"


def test_a_process_makes_room_from_its_own_parked_region(box, device):
    def run():
        load(device, 80 * MiB)
        region().park()
        with ml.region("second", device):
            second = fill(ml.empty(80 * MiB, "uint8", device))
        ml.region("second").park()
        with region().awake():
            assert intact() and ml.region("second").state == "asleep"
        with ml.region("second").awake():
            return has_pattern(second)

    assert box.worker()(run)


def test_a_parked_region_can_be_used_after_the_daemon_has_died(box, monkeypatch):
    monkeypatch.setenv("MEMLEASE_TIMEOUT", "0.5")
    daemon, client = box.serve(gpu_capacity=0), box.client()
    with client.region("model", "cpu") as model:
        array = fill(client.empty(MiB, "uint8", "cpu"))
    model.park()
    daemon.stop(signal.SIGKILL)
    wait_until(lambda: not model._session.channel.has_daemon())
    with model.awake():
        assert has_pattern(array)


def test_a_stopped_owner_is_named_and_its_region_stays(box):
    owner, other = box.worker(), box.worker()
    owner(load, "cpu", 80 * MiB)
    owner(lambda: region().park())
    owner.pause()
    with pytest.raises(ml.OutOfMemoryError, match=f"No answer from pid {owner.pid}"):
        other(ml.alloc, 60 * MiB, "cpu")
    owner.resume()
    assert owner(lambda: region().wake() or intact())


def test_three_that_each_need_most_of_the_device_take_turns_unprompted(box, device):
    def take_turns():
        for _ in range(4):
            with region().awake():
                assert intact()

    box.serve(cpu_capacity="40MiB", gpu_capacity="40MiB")
    workers = [box.worker() for _ in range(3)]
    for number, worker in enumerate(workers):
        worker(load, device, 24 * MiB - number)
        worker(lambda: region().park())
    for worker in workers:
        worker.start(take_turns)
    assert [worker.result() for worker in workers] == [None] * 3


def test_parking_pins_memory_for_the_move_ahead_of_it(box):
    daemon = box.serve()
    worker = box.worker()
    worker(load, "gpu0", 20 * MiB)
    worker(lambda: region().park())
    wait_until(lambda: daemon.pool_stats("pinned_host")["cachedBytes"] == 20 * MiB)
    worker(lambda: region().sleep())
    assert daemon.pool_stats("pinned_host")["cachedBytes"] == 0


def test_sleep_waits_for_queued_work(box):
    def run():
        import cupy

        load("gpu0", MiB)
        (array,) = held("arrays")
        array.data.memset_async(7, MiB, stream := cupy.cuda.Stream(non_blocking=True))
        region().sleep()
        region().wake()
        return stream.done and (on_host(array) == 7).all()

    assert box.worker()(run)


def test_a_forked_child_has_its_own_copy_of_an_awake_region_and_cannot_move_it(box):
    def child():
        with pytest.raises(ValueError, match="parent process"):
            held("region").sleep()
        return intact() and has_pattern(fill(ml.empty(MiB, "uint8", "cpu")))

    def run():
        load("cpu", MiB)
        with region():
            hold("region", region())
            return in_child(child)

    assert box.worker(fresh=True)(run) == 0


def test_a_worker_that_dies_asleep_leaves_nothing_in_the_tier(box, device):
    worker = box.worker(fresh=True)
    worker(load, device, 8 * MiB)
    worker(lambda: region().sleep())
    worker.kill()
    wait_until(lambda: box.daemon.used(tier_of(device)) == 0)


@pytest.mark.real_gpu
def test_a_captured_graph_replays_after_a_wake(box):
    def run():
        import cupy

        with cupy.cuda.Stream(non_blocking=True) as stream:
            with ml.region("model", "gpu0"):
                counter = ml.zeros(1000, "int32", "gpu0")
            counter += 1  # Compiles the kernel.
            stream.begin_capture()
            counter += 1
            graph = stream.end_capture()
            region().sleep()
            region().wake()
            graph.launch()
            return set(counter.get().tolist())

    assert box.worker()(run) == {2}


def test_a_region_takes_the_allocations_of_any_client(box, device):
    def check(address):
        with ml.Client(address) as other, ml.region("model", device):
            block = other.alloc(MiB, device)
            assert region()._heap.live_bytes == block.size

    box.worker()(check, box.daemon.address)


def test_a_closed_clients_region_takes_nothing(box, device):
    def check(address):
        other = ml.Client(address)
        with other.region("model", device):
            other.close()
            return ml.alloc(MiB, device).size

    assert box.worker()(check, box.daemon.address) == MiB


def test_many_regions_leave_the_process_its_addresses(box):
    def make():
        for number in range(100):
            with ml.region(str(number), "cpu"):
                ml.alloc(16, "cpu")
        return psutil.Process().memory_info().vms

    box.serve(cpu_capacity="64GiB")
    assert box.worker(fresh=True)(make) < 200 << 30


def test_a_region_that_has_outgrown_its_addresses_sleeps_and_wakes(box, device):
    def check():
        heap = ml.region("model", device)._heap
        heap.set_source(heap.session.channel.holds, heap.device_id, MiB, [])  # It reserves by this.
        load(device, 1, 3 * MiB, 77, 40 * MiB + 5, 9 * MiB)
        assert len(region()._heap.backing._ranges) > 1
        region().sleep()
        region().wake()
        return intact()

    assert box.worker()(check)
