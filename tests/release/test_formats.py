"""Files that an earlier release wrote. Every later one must open them, so they never change.

`format1` is the state directory of a daemon of uid 0 with no GPU. It was stopped with three buffers
on disk, a quota, and a worker that had a heap, a view, a draft and a sleeping region.

`format2` is such a directory too, as `write_format2.py` left it.

`0.1.0` is that release's default directory, as `write_files.py` left it.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import memlease as ml
from harness import MiB
from memlease_common.drivers import swapfile
from memlease_server.restart import catalogue

HERE = Path(__file__).parent


def test_todays_formats_have_files_here():
    assert list(HERE.glob(f"format{catalogue.FORMAT}/*.db"))
    assert list(HERE.glob(f"format{swapfile._VERSION}/*.swap"))


def serve_copy_of(box, folder):
    state = shutil.copytree(HERE / folder, box.folder / "state")
    address = box.folder.resolve() / "run"
    digest = hashlib.sha256(bytes(address)).hexdigest()[:12]
    (state / "catalogue.db").rename(state / f"catalogue-{digest}.db")
    return box.serve(runtime_dir=address, swap_dir=state)


def test_a_daemon_opens_format_1(box):
    address = (daemon := serve_copy_of(box, "format1")).address

    with ml.Client(address, tenant="0/blue") as blue, ml.Client(address, tenant="0/red") as red:
        on_disk = [each.name for each in blue.list_buffers() if each.state == "disk"]
        assert on_disk == ["array", "bytes é"]
        array, model = blue.get("array"), red.get("model")
        np.testing.assert_array_equal(
            array, np.arange(600, dtype="f4").reshape(20, 30), strict=True
        )
        assert bytes(blue.get("bytes é")) == bytes(range(256)) * 3
        assert {key: (each.dtype.name, each.tolist()) for key, each in model.items()} == {
            "weight": ("bfloat16", [[1, 2], [3, 4]]),
            "step": ("int64", 7),
        }
        (rule,) = [each for each in daemon.stats()["tenants"] if "quotaBytes" in each]
        assert (rule["device"], rule["quotaBytes"], rule["priority"]) == ("cpu0", 64 * MiB, 5)
        for client in blue, red:
            for buffer in client.list_buffers():
                client.delete(buffer.name)


@pytest.mark.pytorch
def test_a_daemon_opens_format_2(box):
    def read():
        import torch

        assert [bytes(ml.get(f"small {n}")) for n in range(1, 40)] == [
            b"%d" % n for n in range(1, 40)
        ]
        assert len(ml.list_buffers()) == 43 and ml.get("viewed").tolist() == [7]
        plain, pickled = ml.get("plain"), ml.get("pickled")
        assert plain[("key", 1)] is plain["again"] and plain["again"][0].tolist() == [
            [0, 1],
            [2, 3],
        ]
        assert plain["again"][1].tolist() == [[0, 2], [1, 3]] and plain["rest"] == [
            b"x",
            1j,
            {2**70},
        ]
        assert pickled["masked"].tolist() == [None, 7] and pickled["range"] == range(3)
        assert pickled["quantised"].dequantize().tolist() == [0.5]
        model = ml.torch.shared_model("model", None, version=3)
        assert model(torch.ones(2)).tolist() == [3] and model.bias.grad.tolist() == [1]
        for each in ml.list_buffers():
            ml.delete(each.name)

    serve_copy_of(box, "format2")
    box.worker(tenant="0/blue")(read)


@pytest.mark.pytorch
@pytest.mark.standin
@pytest.mark.parametrize(
    "then", ["", "memlease stop", "memlease stop && rm $HOME/.local/*/*/*/*.db"]
)
def test_what_0_1_0_left_in_its_default_place_is_moved_and_opens_whole(machine, then):
    def read():
        import torch

        def skeleton():
            return torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3, bias=False))

        model = ml.torch.shared_model("model", None, skeleton)
        assert model[0].weight is model[1].weight and not model.training
        assert model[0].weight.tolist() == [[0, 1], [2, 3], [4, 5]]
        assert (ml.get("array") == np.arange(600, dtype="f4").reshape(20, 30)).all()
        assert bytes(ml.get("bytes é")) == bytes(range(256)) * 3
        assert ml.get("dict")["weight"].tolist() == [[1, 2], [3, 4]] and ml.get("dict")["step"] == 7
        assert ml.get("on a GPU").get().tolist() == list(range(100))
        assert bytes(ml.get("replaced")) == b"new"
        return sorted(each.name for each in ml.list_buffers() if each.state != "lost")

    old = shutil.copytree(HERE / "0.1.0", machine.var_tmp / "memlease-0")
    first = machine.worker(MEMLEASE_PINNED_CAPACITY="0")
    with pytest.raises(ml.DataLossError):
        first(lambda: ml.get("resident"))
    assert "64 MiB" in machine.run("memlease quota blue")
    assert not list(old.iterdir())
    first.kill()
    machine.run(then)
    assert machine.worker()(read) == ["array", "bytes é", "dict", "model", "on a GPU", "replaced"]


@pytest.mark.pytorch
def test_a_shared_model_of_format_1_opens_and_a_later_one_is_refused(box):
    note = {"order": [1, 0], "grad": False, "host": True, "tied_to": "weight"}

    def attach(number):
        import torch

        text = json.dumps({"format": number, "tensors": {"weight": note}, "training": []})
        notes = torch.tensor(list(text.encode()), dtype=torch.uint8)
        ml.put(str(number), {"weight": torch.arange(2.0).view(2, 1), "__memlease__": notes})
        model = ml.torch.shared_model(str(number), None, lambda: torch.nn.Linear(2, 1, bias=False))
        return model.weight.tolist(), model.weight.requires_grad, model.training

    worker = box.worker()
    assert worker(attach, 1) == ([[0, 1]], False, False)
    with pytest.raises(ValueError, match="a later release"):
        worker(attach, 1000)
