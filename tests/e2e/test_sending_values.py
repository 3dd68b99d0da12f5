"""What `get` returns, and any view of it, reaches a worker without a copy."""

import multiprocessing
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import memlease as ml
from harness import TIMEOUT, MiB
from harness.inside import has_pattern, held, hold, on_host, pattern
from harness.tables import open_table

PRELUDE = """
import multiprocessing, sys
import numpy as np
import memlease as ml

def is_mapped(address):
    for line in open("/proc/self/maps"):
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= address < end:
            return "memfd:memlease" in line
"""


def run_script(box, text, *arguments):
    (script := box.folder / "program.py").write_text(PRELUDE + textwrap.dedent(text))
    command = [sys.executable, script, *arguments]
    result = subprocess.run(command, env=box.env(), capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


def send(thing):
    return bytes(ForkingPickler.dumps(thing))


@pytest.mark.parametrize("way", ["fork", "spawn", "forkserver", "loky", "multiprocessing"])
@pytest.mark.operations
def test_workers_map_views_and_their_writes_arrive(box, way):
    program = """
        def work(index, source, target, text):
            assert is_mapped(source.ctypes.data) and not source.flags.writeable
            assert is_mapped(np.asarray(text).ctypes.data) and text == b"text"
            target[...] = source + index

        def run(tasks):
            if sys.argv[1] in ("loky", "multiprocessing"):
                import joblib  # Only now, after the arrays were made.

                return joblib.Parallel(2, sys.argv[1])(joblib.delayed(work)(*t) for t in tasks)
            with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                return pool.starmap(work, tasks)

        if __name__ == "__main__":
            grid = np.arange(600_000).reshape(6, -1)
            ml.put("in", {"grid": [grid]}, persistent=False)
            ml.put("out", np.zeros_like(grid), persistent=False)
            ml.put("text", b"text", persistent=False)
            source, named = ml.get("in")["grid"][0], ml.get("out", writable=True)
            unnamed = ml.zeros(grid.shape, grid.dtype, "cpu_shared")
            for target in named, unnamed:
                cuts = [np.s_[:2], np.s_[3:1:-1, ::-1], np.s_[4:, ::2], np.s_[4:, 1::2]]
                run([(1, source[cut].T, target[cut].T, ml.get("text")) for cut in cuts])
                assert np.array_equal(target, grid + 1)
    """
    run_script(box, program, way)


@pytest.mark.pytorch
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_data_loader_maps_its_dataset_and_hands_batches_back_by_reference(box, method):
    program = """
        import functools, torch
        from torch.utils.data import DataLoader, Dataset

        class Rows(Dataset):
            def __init__(self, value):
                self.value = value

            def __len__(self):
                return 30

            def __getitem__(self, index):
                images, rows, scale = self.value
                assert is_mapped(images.data_ptr()) and is_mapped(rows.ctypes.data)
                assert is_mapped(scale.data_ptr()) and type(scale) is torch.nn.Parameter
                more = rows[index].copy(), index, "text"
                return {"image": images[index] * scale.detach(), "more": more}

        if __name__ == "__main__":
            images, scale = torch.rand(30, 3, 8, 8), torch.nn.Parameter(torch.rand(8))
            ml.put("data", (images, np.arange(60).reshape(30, 2), scale), persistent=False)
            data = Rows(ml.get("data"))
            loader = functools.partial(DataLoader, data, 8, collate_fn=ml.torch.collate)
            batches = list(loader(num_workers=2, multiprocessing_context=sys.argv[1]))
            assert all(is_mapped(each["image"].data_ptr()) for each in batches)
            plain = list(DataLoader(data, 8))
            assert repr(batches) == repr(plain) == repr(list(loader()))
            assert all(torch.equal(a["image"], b["image"]) for a, b in zip(batches, plain))
    """
    run_script(box, program, method)


@pytest.mark.pytorch
def test_tensors_frames_and_tables_go_to_joblib_by_reference(box):
    program = """
        import joblib, pandas as pd, pyarrow as pa, torch

        def work(tensor, frame, table):
            addresses = frame["x"].to_numpy().ctypes.data, table["a"].chunk(0).buffers()[1].address
            assert all(map(is_mapped, [tensor.data_ptr(), *addresses]))
            return tensor.sum().item(), frame["x"].sum(), table["a"][-1].as_py()

        if __name__ == "__main__":
            value = torch.ones(9), pd.DataFrame({"x": np.ones(10**6)}), pa.table({"a": range(5)})
            ml.put("name", value, persistent=False)
            tensor, frame, table = ml.get("name")
            task = joblib.delayed(work)(tensor[2:], frame, table)
            assert joblib.Parallel(2)([task]) == [(7, 10**6, 4)]
    """
    run_script(box, program)


def test_a_message_keeps_a_value_that_is_replaced_and_lends_it_once(box, device, transport):
    sender, receiver = box.worker(), box.worker()

    def put_and_send():
        ml.put("name", pattern(2 * MiB), device=device)
        hold("value", value := ml.get("name"))
        return send([value[start:] for start in range(0, 1000, 10)])

    before = box.daemon.stats()["requestCount"]
    message = sender(put_and_send)
    assert len(message) < 20_000 and box.daemon.stats()["requestCount"] < before + 10
    sender(lambda: ml.put("name", b"new", replace=True) and hold("value", None))
    receiver(lambda: hold("views", pickle.loads(message)))
    assert receiver(lambda: has_pattern(held("views")[0]))
    assert receiver(lambda: on_host(held("views")[1])[0]) == pattern(11)[10]


@pytest.mark.pytorch
def test_a_tensor_that_was_changed_is_sent_as_it_is_now(box):
    def check():
        import torch

        ml.put("name", torch.zeros(100, 1024))
        tensor = ml.get("name")
        address, tensor[50, 0] = tensor.data_ptr(), 7
        changed, unchanged = send(tensor[50]), send(tensor[:40])
        assert len(unchanged) < 1000 and 4096 < len(changed) < 8192
        assert tensor.data_ptr() == address and not pickle.loads(unchanged).any()
        return pickle.loads(changed)[0].item()

    assert box.worker()(check) == 7


@pytest.mark.torch_cuda
@pytest.mark.gpu_first
def test_a_cuda_tensor_from_get_is_sent_by_reference(box):
    def put_and_send():
        import torch

        ml.put("name", torch.from_numpy(pattern(MiB).copy()).cuda())
        return send(ml.get("name")[10:])

    def receive(message):
        tensor = pickle.loads(message)
        return tensor.is_cuda and tensor.cpu().numpy().tobytes() == pattern(MiB)[10:].tobytes()

    sender = box.worker(fresh=True)
    assert len(message := sender(put_and_send)) < 1000
    assert box.worker(fresh=True)(receive, message)


def test_an_array_that_may_go_to_another_machine_is_copied(box):
    def check():
        ml.put("name", pattern(1000))
        with Listener(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
            accepted = thread.submit(listener.accept)
            with Client(listener.address) as near, accepted.result(TIMEOUT) as far:
                near.send(ml.get("name"))
                return pattern(1000).tobytes() in far.recv_bytes()

    assert box.worker()(check)


@pytest.mark.pytorch
def test_a_tensor_in_a_private_heap_is_sent_as_pytorch_sends_any_other(box):
    def send():
        from multiprocessing.reduction import ForkingPickler

        import torch.multiprocessing

        ml.alloc(1, "cpu_shared")  # From now on, memlease sees what is sent.
        tensor = ml.empty(4, torch.int32, "cpu").fill_(7)
        return ForkingPickler.loads(ForkingPickler.dumps(tensor)).tolist()

    assert box.worker()(send) == [7] * 4


def test_other_arrays_are_sent_as_before(box):
    def check():
        ml.put("name", pattern(1000))
        ours, theirs = multiprocessing.Pipe()
        ours.send([ml.get("name") + 0, np.array([None]), np.ma.masked_less([1, 2], 2)])
        copy, objects, masked = theirs.recv()
        return has_pattern(copy) and copy.flags.writeable, objects.tolist(), masked.tolist()

    assert box.worker()(check) == (True, [None], [None, 2])


@pytest.mark.pytorch
@pytest.mark.parametrize("rows", [5000, 500_000], ids=["in a table", "large"])
def test_views_that_other_libraries_made_and_text_columns_are_sent_by_reference(box, rows):
    def check():
        import pandas as pd
        import pyarrow as pa
        import torch

        open_table()
        numbers, frame = np.arange(rows), pd.DataFrame({"text": ["some text"] * rows})
        ml.put("name", [torch.arange(rows), numbers, pa.array(numbers + 0), frame])
        tensor, array, column, text = ml.get("name")
        views = [tensor.numpy()[5:], torch.from_numpy(array[5:]), column.to_numpy()[5:]]
        message = send([*views, text])
        assert len(message) < 3000
        *got, text = pickle.loads(message)
        return all(np.array_equal(each, numbers[5:]) for each in got) and text.equals(frame)

    assert box.worker()(check)
