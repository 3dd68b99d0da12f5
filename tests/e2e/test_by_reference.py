"""Buffers, `cpu_shared` blocks and arrays on them cross to other processes with no copy."""

import io
import multiprocessing
import os
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import cloudpickle
import numpy as np
import pytest

import memlease as ml
from harness import TIMEOUT, MiB, wait_until
from harness.inside import drop, fill, has_pattern, held, hold, pattern

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import this file.


class Portable:
    """Lets `multiprocessing` send a function or an object that a spawned child cannot import."""

    def __init__(self, thing):
        self.thing = thing

    def __call__(self, *arguments):
        return self.thing(*arguments)

    def __reduce__(self):
        return pickle.loads, (cloudpickle.dumps(self.thing),)


def send(thing):
    """What a queue would put on the wire."""
    return bytes(ForkingPickler.dumps(thing))


def shared(size, seed=0):
    return fill(ml.empty(size, "uint8", "cpu_shared"), seed)


def wait_for_live_bytes(box, worker, size):
    wait_until(lambda: box.daemon.lease_of(worker.pid)["liveBytes"] == size, f"{size} live bytes")


@pytest.mark.parametrize(
    ("method", "transport"), [("fork", "local"), ("fork", "grpc"), ("spawn", "local")]
)
def test_pools_and_executors_write_to_the_senders_memory_and_send_their_own(box, method, transport):
    def in_child(buffer, block, array, seed):
        for each in buffer.view(), np.asarray(block), array:
            fill(each, seed)
        return ml.put(f"reply {seed}", pattern(MiB), persistent=False), shared(MiB)

    def check():
        context, task = multiprocessing.get_context(method), Portable(in_child)
        buffer, block = ml.create("draft", MiB, "cpu"), ml.alloc(MiB, "cpu_shared")
        array = ml.zeros((512, 512), "int32", "cpu_shared")
        mine = [buffer.view(), np.asarray(block), array]

        with context.Pool(1) as pool:
            replies = [pool.apply_async(task, (buffer, block, array, 1)).get(TIMEOUT)]
        assert all(has_pattern(each, seed=1) for each in mine)
        with ProcessPoolExecutor(1, context) as executor:
            replies.append(executor.submit(task, buffer, block, array, 2).result(TIMEOUT))
        assert all(has_pattern(each, seed=2) for each in mine)

        # Both children have gone, and so have their names.
        wait_until(lambda: not ml.list_buffers())
        assert all(has_pattern(reply.view()) and has_pattern(array) for reply, array in replies)

    box.worker(env=box.env())(check)


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.pytorch
def test_a_data_loader_passes_batches_by_reference(box, method):
    address = str(box.daemon.address)

    class Batches:
        def __init__(self, table):
            self.table = table

        def __len__(self):
            return 4

        def __getitem__(self, index):
            self.table[index] = index + 1
            tensor = ml.empty((256, 1024), "float32", "cpu_shared", like="torch").fill_(index)
            buffer = ml.create(f"batch {index}", MiB, "cpu")
            fill(buffer.view(), index)
            return tensor, shared(MiB, index), buffer

    class PortableBatches(Batches):
        def __reduce__(self):
            return Portable(Batches), (self.table,)

    def check():
        import torch

        table = ml.zeros(4, "int64", "cpu_shared")
        loader = torch.utils.data.DataLoader(
            PortableBatches(table),
            batch_size=None,
            collate_fn=tuple,
            num_workers=1,
            multiprocessing_context=method,
            timeout=2 * TIMEOUT,
        )
        with mock.patch.dict(os.environ, MEMLEASE_ADDRESS=address):  # For a spawned child.
            batches = list(loader)
        assert table.tolist() == [1, 2, 3, 4]
        for index, (tensor, array, buffer) in enumerate(batches):
            assert tensor.unique().tolist() == [index]
            assert has_pattern(array, index) and has_pattern(buffer.view(), index)
            message = send((tensor, array, buffer))
            assert len(message) < 2000
            pickle.loads(message)  # Or it would wait for as long as a receiver might come.

    box.worker()(check)


def test_a_buffer_is_a_few_bytes_on_the_wire_and_survives_its_handle(box, device, transport):
    sender, receiver = box.worker(), box.worker()

    def fill_and_drop():
        with ml.create("draft", 2 * MiB, device) as buffer:
            fill(buffer.view())
            return pickle.dumps(buffer)

    message = sender(fill_and_drop)
    assert len(message) < 1000
    receiver(lambda: hold("buffer", pickle.loads(message)))
    sender(lambda: ml._internal.default.connected().close())
    assert receiver(lambda: has_pattern(held("buffer").view()))
    receiver(lambda: held("buffer").close())
    box.wait_for_used(0)


def test_a_buffer_that_ended_in_transit_says_so_when_it_is_used(box):
    sender = box.client()
    message = pickle.dumps(sender.put("brief", b"x", persistent=False))
    sender.close()

    def receive():
        buffer = pickle.loads(message)
        with pytest.raises(ml.NotFoundError, match="'brief' is gone"):
            buffer.view()

    box.worker()(receive)


def test_a_buffer_reaches_a_receiver_of_another_tenant_or_daemon(box):
    elsewhere = box.worker(fresh=True)
    box.serve()
    other_tenant = box.worker(tenant="blue")
    message = pickle.dumps(box.client(tenant="red").put("name", pattern(MiB), persistent=False))
    for receiver in elsewhere, other_tenant:
        assert receiver(lambda: has_pattern(pickle.loads(message).view()))


def test_a_block_is_not_reused_until_the_last_process_has_dropped_it(box, transport):
    first, second, third = box.worker(), box.worker(), box.worker()

    def churn():
        return all(has_pattern(shared(MiB, seed), seed) for seed in (1, 2, 3))

    message = first(lambda: send(shared(MiB)))
    assert first(churn)
    message = second(lambda: send(pickle.loads(message)))
    assert first(churn)
    third(lambda: hold("array", pickle.loads(message)))
    assert first(churn)
    assert third(lambda: has_pattern(held("array")))
    wait_for_live_bytes(box, first, MiB)

    third(drop)
    wait_for_live_bytes(box, first, 0)
    first(ml.release_all)
    box.wait_for_used(0)


def test_one_block_goes_to_several_receivers_and_outlives_its_lender(box):
    receivers, lender = [box.worker(), box.worker()], box.worker(fresh=True)
    lender(lambda: hold("array", shared(MiB)))
    for receiver in receivers:
        message = lender(lambda: send(held("array")))
        receiver(lambda message=message: hold("array", pickle.loads(message)))
    lender.kill()
    wait_until(lambda: not box.daemon.lease_of(lender.pid))
    assert receivers[0](lambda: has_pattern(held("array")))
    receivers[0](lambda: fill(held("array"), seed=1).size)
    assert receivers[1](lambda: has_pattern(held("array"), seed=1))


def test_a_block_comes_back_to_its_lender_when_the_borrower_is_killed(box):
    lender, borrower = box.worker(), box.worker(fresh=True)
    message = lender(lambda: send(shared(MiB)))
    borrower(lambda: hold("array", pickle.loads(message)))
    borrower.kill()
    wait_for_live_bytes(box, lender, 0)


def test_a_block_waits_a_while_for_a_stranger_after_its_lender_has_gone(box):
    def lend():
        return [send(fill(ml.empty(MiB, "uint8", "cpu_shared"), seed)) for seed in range(2)]

    lender, receiver = box.worker(), box.worker()
    prompt, late = lender(lend)
    lender.kill()
    wait_until(lambda: not box.daemon.lease_of(lender.pid))
    assert receiver(lambda: has_pattern(pickle.loads(prompt)))
    box.wait_for_used(0)
    with pytest.raises(ml.NotFoundError, match="ended with its creator"):
        receiver(lambda: pickle.loads(late) and None)


def test_slices_keep_their_strides_and_their_flags(box):
    sender, receiver = box.worker(), box.worker()

    def slices():
        grid = ml.empty((4, 6), ">i2", "cpu_shared")
        grid[...] = np.arange(24).reshape(4, 6)
        hold("grid", grid)
        return send([grid.T[::-2, 1:], np.broadcast_to(grid[1], (2, 6)), grid[2, 3, ...], grid[4:]])

    message = sender(slices)
    receiver(lambda: hold("slices", pickle.loads(message)))
    sender(lambda: held("grid").__imul__(2).size)
    grid = np.arange(24).reshape(4, 6) * 2
    assert receiver(lambda: [(each.tolist(), each.flags.writeable) for each in held("slices")]) == [
        (grid.T[::-2, 1:].tolist(), True),
        ([grid[1].tolist()] * 2, False),
        (30, True),
        ([], True),
    ]


@pytest.mark.pytorch
def test_a_tensor_keeps_its_strides_and_can_be_passed_on(box):
    worker, go_between = box.worker(), box.worker()

    def start():
        import torch

        hold("tensor", ml.zeros((4, 6), torch.bfloat16, "cpu_shared"))
        return send(held("tensor").T[1::2, 2:])

    message = worker(start)
    message = go_between(lambda: send(pickle.loads(message).fill_(1)[0]))
    worker(lambda: pickle.loads(message).fill_(2).numel())
    assert worker(lambda: held("tensor").tolist()) == [[0] * 6] * 2 + [[0, 2, 0, 1, 0, 1]] * 2


@pytest.mark.pytorch
def test_other_arrays_and_other_picklers_copy_as_ever(box):
    def check():
        import torch

        array, tensor = shared(1000), ml.zeros(3, "int8", "cpu_shared", like="torch")
        file = io.BytesIO()
        torch.save(tensor, file)
        copies = [
            pickle.loads(pickle.dumps(array)),
            pickle.loads(send(fill(ml.empty(1000, "uint8", "cpu")))),
            pickle.loads(send(np.array(pattern(1000)))),
        ]
        array[...] = tensor[...] = 1
        assert all(map(has_pattern, copies))
        assert not torch.load(io.BytesIO(file.getvalue())).any()
        assert pickle.loads(send(np.array([None, "a"]))).tolist() == [None, "a"]
        assert pickle.loads(send(ml.empty((0, 2), "uint8", "cpu_shared"))).shape == (0, 2)
        for other in torch.ones(2), torch.ones(2).to_sparse(), torch.ones(2, requires_grad=True):
            assert pickle.loads(send(other)).to_dense().tolist() == [1, 1]

    box.worker()(check)


def test_a_freed_block_cannot_be_sent_but_its_array_can(box):
    def check():
        block = ml.alloc(1000, "cpu_shared")
        array = fill(np.asarray(block))
        block.free()
        with pytest.raises(ValueError, match="freed"):
            pickle.dumps(block)
        fill(pickle.loads(send(array)), seed=1)
        return has_pattern(array, seed=1)

    assert box.worker()(check)


@pytest.mark.pytorch
def test_sending_a_tensor_neither_changes_it_nor_takes_it_off_its_buffer(box):
    def run():
        import torch

        numbers = ml.zeros(1, torch.complex64, "cpu_shared").fill_(1 + 2j)
        assert pickle.loads(send(numbers.conj().imag)).item() == -2

        ml.put("name", torch.zeros(3))
        writable = ml.get("name", writable=True)
        pickle.loads(send(writable))
        writable += 1
        return ml.get("name").tolist()

    assert box.worker()(run) == [1, 1, 1]
