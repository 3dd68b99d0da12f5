"""Any value that pickles comes back equal, with its arrays mapped and stored once."""

import collections
import dataclasses
import datetime
import json
import math
import signal
import threading

import numpy as np
import pytest
import safetensors
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import memlease as ml
from harness import MiB
from harness.inside import fill, has_pattern, on_host, pattern
from memlease.v1 import memory_pb2 as pb
from memlease.v1.buffer_pb2 import Array, Layout


@dataclasses.dataclass
class Batch:
    rows: object
    note: object = None


Pair = collections.namedtuple("Pair", "left right")


class Tagged(np.ndarray):
    def __array_finalize__(self, other):
        self.tag = getattr(other, "tag", None)


class Opaque:
    def __init__(self, inside):
        self.inside = inside


def facts(value):
    """What must survive, in a form that `==` compares exactly."""
    if isinstance(value, np.ndarray | np.generic):
        content = value.tolist() if value.dtype.hasobject else value.tobytes()
        return type(value), value.dtype, value.shape, content
    if isinstance(value, dict):
        return type(value), [(facts(key), facts(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(facts, value))
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(facts(each)) for each in value)
    if isinstance(value, Batch | Opaque):
        return type(value), facts(vars(value))
    return type(value), repr(value)


def is_mapped(array):
    address = array.ctypes.data if isinstance(array, np.ndarray) else array
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= address < end:
                return "memfd:memlease" in line
    return False


def encoding_of(box, name):
    return box.daemon.call("GetBuffer", pb.GetBufferRequest(name=name)).layout.arrays[-1].dtype


KEYS = st.none() | st.integers() | st.text() | st.binary() | st.tuples(st.integers(), st.text())
LEAVES = st.one_of(
    KEYS,
    st.booleans() | st.floats() | st.complex_numbers() | st.binary().map(bytearray),
    st.sampled_from([2**70, "\ud83d\ude00 \udc80", "é" * 2000, b"\0" * 2000, np.float16(1.5)]),
    hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3)),
    st.sets(KEYS, max_size=3) | st.frozensets(KEYS, max_size=3),
)


def containers(inner):
    lists, dicts = st.lists(inner, max_size=4), st.dictionaries(KEYS, inner, max_size=4)
    return lists | lists.map(tuple) | dicts | dicts.map(collections.OrderedDict)


def test_plain_containers_come_back_equal_with_no_pickle(box):
    client = box.client()

    @settings(max_examples=150)
    @given(st.recursive(LEAVES, containers, max_leaves=12))
    def check(value):
        client.put("name", [value], replace=True)
        assert facts(client.get("name")) == facts([value])
        assert encoding_of(box, "name") == '"json"'
        client.put("name", Batch(value), replace=True)
        assert facts(client.get("name")) == facts(Batch(value))

    check()


@pytest.mark.parametrize(
    "value",
    [
        None,
        "text",
        3.5,
        [],
        {1: np.ones(1)},
        {"__memlease_structure__": np.ones(1), "\udc80": np.ones(2)},
        np.array([None, "a"]),
        np.zeros(1, [("a", "u1"), ("b", object)]),
        np.str_("a"),
        Pair(np.ones(2), datetime.date(2027, 1, 2)),
        collections.defaultdict(list, a=np.ones(2)),
        Opaque(np.arange(6).reshape(2, 3).T[::-1]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values_come_back_equal(box, value):
    client = box.client()
    client.put("name", value)
    assert facts(client.get("name")) == facts(value)


def test_subclasses_of_arrays_keep_their_class_and_their_attributes(box):
    client, tagged = box.client(), np.arange(3).view(Tagged)
    tagged.tag = "metres"
    masked = np.ma.masked_less([5, -99, 7], 0)
    masked.fill_value = 4
    records = np.rec.fromrecords([(7, 40)], names="id,age")
    with pytest.warns(PendingDeprecationWarning):
        value = [tagged, masked, records, np.matrix([[0, 1], [2, 3]]), np.ma.array([1.5])]
    client.put("name", value)
    got = client.get("name")
    assert facts(got) == facts(value)
    assert all(map(is_mapped, [*got, got[1].mask]))
    assert (got[0].tag, got[1].mean(), got[1].fill_value, got[2].age) == ("metres", 6, 4, 40)
    assert not any(each.flags.writeable for each in got)


@pytest.mark.parametrize("wrap", [list, Batch])
def test_the_same_object_and_the_same_memory_are_stored_once(box, wrap):
    client, grid, inner = box.client(), pattern(MiB).reshape(1024, 1024).copy(), [1]
    inner.append(inner)
    views = [grid, grid, grid.T, grid[5:], grid[::-2, 3], np.broadcast_to(grid[0], (9, 1024))]
    assert client.put("name", wrap([views, inner, inner])).size < MiB + 4096
    got = client.get("name", writable=True)
    mapped, first, second = got if wrap is list else got.rows
    assert mapped[0] is mapped[1] and first is second is first[1]
    mapped[0] += 1
    grid += 1
    assert facts(mapped) == facts(views)


def test_nothing_outside_a_view_is_stored(box):
    client, secret = box.client(), np.full((1000, 4), 7, "u1")
    secret[:, 0] = 1
    buffer = client.put("name", [secret[:, 0], secret[1:, 0], secret[2:, 0], secret[3:, 0]])
    assert 7 not in buffer.view()


def test_like_applies_to_the_callers_own_arrays_and_other_objects_may_write(box):
    client = box.client()
    client.put("name", Batch(np.zeros(3), Opaque(np.zeros(3))))
    got = client.get("name")
    with pytest.raises(ValueError, match="read-only"):
        got.rows[0] = 1
    got.note.inside[0] = 1
    assert is_mapped(got.note.inside) and not client.get("name").note.inside.any()


@pytest.mark.parametrize("wrap", [list, Batch])
def test_more_arrays_than_a_layout_can_list(box, wrap):
    client, count = box.client(), 66_000
    client.put("name", wrap(list(np.arange(count).reshape(count, 1))))
    got = client.get("name")
    assert np.array_equal(np.concatenate(got if wrap is list else got.rows), np.arange(count))


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (lambda: 1, "value"),
        ({"a": [1, Batch(np.ones(1), {"b": threading.Lock()})]}, "value['a'][1].note['b']"),
        (Opaque((np.ones(1), (each for each in ()))), "value.inside[1]"),
        (np.array([1, lambda: 1], object), "value[(1,)]"),
    ],
)
def test_an_error_names_the_part_that_does_not_pickle(box, value, path):
    client = box.client()
    with pytest.raises(TypeError) as caught:
        client.put("name", value)
    assert str(caught.value).startswith(f"cannot share {path}: ")
    assert client.list_buffers() == []


@pytest.mark.parametrize(
    "text",
    [b"{", b'{"array":5}', b'{"same":0}', b'{"eval":"1"}', b'{"dict":[[[],1]]}', b"[" * 100_000],
    ids=range(6),
)
def test_a_reader_refuses_a_structure_that_makes_no_sense(box, text):
    array = Array(dtype='"json"', item_size_bytes=1, shape=[len(text)])
    request = pb.CreateBufferRequest(name="name", size_bytes=len(text), data=text, publish=True)
    request.layout.CopyFrom(Layout(arrays=[array], keyed=True))
    box.daemon.call("CreateBuffer", request)
    with pytest.raises(ValueError, match="structure is not valid"):
        box.client().get("name")


def test_the_command_line_reads_plain_containers_and_never_unpickles(box, run):
    client, grid = box.client(), np.arange(6).reshape(2, 3)
    client.put("plain", {"state": [{"w": grid, "t": grid.T}], "lr": 0.5, "note": "é"})
    client.put("pickled", Batch(grid))
    assert run("get", "plain", "out.json")[0] == run("get", "plain", "out.safetensors")[0] == 0
    state = [{"w": grid.tolist(), "t": grid.T.tolist()}]
    assert json.loads((box.folder / "out.json").read_text()) == {
        "state": state,
        "lr": 0.5,
        "note": "é",
    }
    with safetensors.safe_open(box.folder / "out.safetensors", "numpy") as file:
        assert np.array_equal(file.get_tensor("state.0.t"), grid.T)
        assert {k: json.loads(v) for k, v in file.metadata().items()} == {"lr": 0.5, "note": "é"}
    status, text = run("get", "pickled", "out.json")
    assert status and "never unpickle" in text


def test_get_or_create_takes_a_ttl_and_returns_its_own_value_however_short_that_is(box):
    client = box.client()
    assert [client.get_or_create("name", lambda n=n: n, ttl=0) for n in range(3)] == [0, 1, 2]
    assert [client.get_or_create("name", lambda n=n: n, ttl=math.inf) for n in (3, 4)] == [3, 3]


# Several devices


def put_on_three_devices():
    import cupy

    with cupy.cuda.Device(1):
        there = fill(cupy.empty(1000, "uint8"), 2)
    value = {"host": pattern(1000), "gpus": [fill(cupy.empty(1000, "uint8"), 1), there]}
    ml.put("name", value, replace=True)


def read_three_devices():
    value = ml.get("name")
    arrays = [value["host"], *value["gpus"]]
    assert all(has_pattern(array, seed) for seed, array in enumerate(arrays))
    return [getattr(array.device, "id", None) for array in arrays]


@pytest.mark.standin
def test_each_array_stays_on_its_own_device_and_all_of_them_move_and_go_together(box, transport):
    writer, reader = box.worker(), box.worker()
    writer(put_on_three_devices)
    writer(put_on_three_devices)
    assert reader(read_three_devices) == [None, 0, 1]
    assert writer(lambda: [each.name for each in ml.list_buffers()]) == ["name"]
    writer(lambda: ml.open("name").swap_out())
    for device in "gpu0", "gpu1":
        assert box.used(device) == 0
    assert reader(read_three_devices) == [None, 0, 1]
    writer(ml.delete, "name")
    for device in "cpu", "gpu0", "gpu1":
        box.wait_for_used(0, device)


@pytest.mark.standin
@pytest.mark.operations
def test_a_value_on_several_devices_survives_restarts_and_is_lost_as_a_whole(box):
    daemon, writer = box.serve(supervise=True), box.worker(fresh=True)
    writer(put_on_three_devices)
    writer.kill()
    for number in signal.SIGKILL, signal.SIGTERM:
        daemon.restart(number)
        reader = box.worker(fresh=True)
        assert reader(read_three_devices) == [None, 0, 1]
        reader.kill()
    daemon.stop(signal.SIGKILL)
    daemon.start()
    with pytest.raises(ml.DataLossError, match="'name'"):
        box.client().get("name")
    assert daemon.stats()["lostBufferCount"] == 1


@pytest.mark.gpu_first
def test_a_nested_value_goes_to_a_gpu_but_another_objects_arrays_do_not(box):
    def check():
        import types

        value = types.SimpleNamespace(rows=[pattern(1000)], chance=np.random.RandomState(0))
        ml.put("name", value, device="gpu0")
        got = ml.get("name")
        assert type(got.rows[0]).__module__ == "cupy" and has_pattern(on_host(got.rows[0]))
        return got.chance.rand() == value.chance.rand()

    assert box.worker()(check)


@pytest.mark.torch_cuda
@pytest.mark.gpu_first
def test_an_optimizers_step_stays_on_the_host_beside_its_cuda_state(box):
    def check():
        import torch

        grid = torch.arange(12.0).view(3, 4).cuda()
        ml.put("name", {"state": {0: {"step": torch.ones(()), "a": grid, "b": grid[1:].T}}})
        step, whole, part = ml.get("name")["state"][0].values()
        assert torch.equal(whole.cpu(), grid.cpu()) and part.stride() == (1, 4)
        return step.device.type, whole.device.type, part.data_ptr() - whole.data_ptr()

    assert box.worker(fresh=True)(check) == ("cpu", "cuda", 16)


# Other libraries


@pytest.mark.pytorch
def test_a_state_dict_and_an_optimizers_state_resume_training_exactly(box):
    def train(resume):
        import torch

        def build():
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
            return model, torch.optim.AdamW(model.parameters())

        model, optimizer = build()
        for step in range(4):
            if step == 2 and resume:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                ml.put("name", state)
                got, (model, optimizer) = ml.get("name"), build()
                assert got["model"]._metadata == state["model"]._metadata
                model.load_state_dict(got["model"])
                optimizer.load_state_dict(got["optimizer"])
            model(torch.eye(4) * step).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return [each.tolist() for each in model.state_dict().values()]

    assert box.worker()(lambda: train(True) == train(False))
    assert encoding_of(box, "name") == '"json"'


@pytest.mark.pytorch
def test_pandas_arrow_scipy_and_scikit_learn(box):
    def make():
        import pandas as pd
        import pyarrow as pa
        import scipy.sparse
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.neighbors import KNeighborsClassifier
        from sklearn.svm import SVC

        rows = np.random.default_rng(0).random((300, 4))
        frame = pd.DataFrame({"x": rows[:, 0], "n": pd.array(range(300), "Int64"), "s": "text"})
        frame = frame.assign(kind=pd.Categorical(["a", "b"] * 150), o=[(1,)] * 300)
        frame.index = pd.date_range("2027", periods=300, tz="UTC")
        kinds = KNeighborsClassifier(), SVC(), RandomForestClassifier(3, random_state=0)
        return {
            "frame": frame,
            "slice": pa.table({"a": np.arange(1_000_000), "b": ["x"] * 1_000_000}).slice(7, 10),
            "unsorted": scipy.sparse.csr_matrix(([1.0, 2, 3], [2, 0, 0], [0, 3]), (1, 3)),
            "models": [each.fit(rows, rows[:, 1] > 0.5) for each in kinds],
            "rows": rows,
        }

    def check():
        import pandas as pd

        got, want = ml.get("name"), make()
        pd.testing.assert_frame_equal(got["frame"], want["frame"])
        assert got["slice"].equals(want["slice"])
        text = got["frame"]["s"].array._pa_array.chunk(0).buffers()[2].address
        inner = got["frame"]["x"].to_numpy(), got["unsorted"].data, got["models"][0]._fit_X
        assert all(map(is_mapped, [*inner, text, got["slice"]["a"].chunk(0).buffers()[1].address]))
        assert got["unsorted"].max() == 5  # This sorts its arrays in place.
        for ours, theirs in zip(got["models"], want["models"], strict=True):
            assert np.array_equal(ours.predict(got["rows"]), theirs.predict(want["rows"]))
        got["frame"].iloc[0, 0] = -1
        pd.testing.assert_frame_equal(ml.get("name")["frame"], want["frame"])

    assert box.worker()(lambda: ml.put("name", make()).size) < MiB
    box.worker()(check)


@pytest.mark.pytorch
def test_frames_that_lazily_share_memory_stay_independent(box):
    def check():
        import pandas as pd

        raw = pd.DataFrame({"x": [1.0, 2.0], "y": [3.0, 4.0]})
        ml.put("name", [raw, raw.rename(columns=str.upper), raw["y"], raw.set_index("y")])
        first, renamed, column, indexed = ml.get("name")
        renamed.loc[0, "Y"] = column[1] = -1
        assert first.equals(raw) and indexed.equals(raw.set_index("y")) and column[0] == 3
        ml.put("name", raw, replace=True)
        shared = ml.get("name", writable=True)
        shared.loc[0, "x"] = 9
        return ml.get("name").loc[0, "x"]

    assert box.worker()(check) == 9
