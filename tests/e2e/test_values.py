"""What a value may be, and how it comes back: dtypes, shapes, aliases and frameworks."""

import collections
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import memlease as ml
from harness import MiB
from harness.inside import drop, fill, has_pattern, held, hold, on_host, pattern
from memlease.v1.buffer_pb2 import Array, Layout
from memlease.v1.memory_pb2 import CreateBufferRequest

EVERYWHERE = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128", "bfloat16"),
]
FP8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
NUMPY_ONLY = [
    *(">i4", ">c16", "longdouble", "S5", ">U3", "V7", "datetime64[ns]", ">m8[3D]"),
    ml_dtypes.int4,
    np.dtype([("a", "u1"), ("b", ">f8")], align=True),
    [("x", "<f4", (2, 3)), (("a title", "y"), [("z", "S2"), ("w", ml_dtypes.bfloat16)])],
    {"names": ["late", "early"], "formats": ["u2", "u1"], "offsets": [6, 1], "itemsize": 16},
]
SHAPES = [(), (0,), (3, 0, 2), (1,), (2, 3, 5)]


def samples(dtypes):
    """Every dtype in every shape, full of random bits."""
    value = {}
    for seed, dtype in enumerate(map(np.dtype, dtypes)):
        for shape in SHAPES:
            raw = pattern(int(np.prod(shape)) * dtype.itemsize, seed)
            value[f"{dtype} {shape}"] = np.ndarray(
                shape, dtype, (raw & 1 if dtype.kind == "b" else raw).tobytes()
            )
    return value


def facts(array):
    return array.dtype, array.shape, array.tobytes()


def assert_same(got, expected):
    assert list(got) == list(expected)
    for key, array in expected.items():
        assert facts(got[key]) == facts(array), key


def test_numpy_arrays_come_back_equal_alone_and_in_a_dict(box):
    client, value = box.client(), samples(EVERYWHERE + FP8 + NUMPY_ONLY)
    client.put("dict", value)
    assert_same(client.get("dict"), value)
    for array in value.values():
        client.put("array", array, replace=True)
        assert facts(client.get("array")) == facts(array)


def test_any_slice_of_any_array_comes_back_equal_in_c_order(box):
    client = box.client()

    @settings(max_examples=60)
    @given(st.data(), hnp.nested_dtypes(max_leaves=3), hnp.array_shapes(min_dims=0, min_side=0))
    def check(data, dtype, shape):
        whole = np.ndarray(shape, dtype, pattern(int(np.prod(shape)) * dtype.itemsize).tobytes())
        whole = whole.transpose(data.draw(st.permutations(range(len(shape)))))
        index = data.draw(hnp.basic_indices(whole.shape, allow_ellipsis=False))
        array = whole[*(index if isinstance(index, tuple) else [index]), ...]
        client.put("name", array, replace=True)
        got = client.get("name")
        assert facts(got) == facts(array)
        assert got.flags.c_contiguous

    check()


def test_a_reader_that_has_not_imported_ml_dtypes_gets_bfloat16(box):
    box.client().put("name", np.array([1.5], ml_dtypes.bfloat16))
    assert box.worker(fresh=True)(lambda: ml.get("name").tolist()) == [1.5]


def test_bytes_come_back_as_a_read_only_memoryview(box, transport):
    client, large = box.client(), pattern(MiB).tobytes()
    for data in b"", b"abc", bytearray(b"abc"), memoryview(b"abcdef")[::2], large:
        client.put("name", data, replace=True)
        got = client.get("name")
        assert (type(got), got.readonly, got.tobytes()) == (memoryview, True, bytes(data))
    client.get("name", writable=True)[:2] = b"hi"
    assert client.get("name", like="numpy")[:3].tobytes() == b"hi" + large[2:3]


def test_scalars_and_other_mappings_are_values(box):
    client = box.client()
    client.put("scalar", np.float32(1.5))
    client.put("empty", {})
    client.put("ordered", collections.OrderedDict({"z": np.ones(1), "": np.zeros(1)}))
    assert facts(client.get("scalar")) == facts(np.array(1.5, "float32"))
    assert client.get("empty") == {}
    assert client.get("ordered") == {"z": 1, "": 0}


def test_aliases_are_stored_once_and_stay_aliases(box, device):
    def check():
        array = pattern(2 * MiB).reshape(2048, 1024)
        value = {"a": array, "b": array, "wide": array.view("uint16"), "turned": array.T}
        size = ml.put("name", value, device=device).size
        got = ml.get("name", writable=True)
        equal = all(np.array_equal(on_host(got[key]), value[key]) for key in ("a", "b", "wide"))
        equal &= got["turned"].strides == array.T.strides
        equal &= np.array_equal(on_host(got["turned"].T), array)
        fill(got["a"], seed=1)
        return size < 2 * MiB + 1024, equal, got["a"] is got["b"], has_pattern(got["wide"], seed=1)

    assert box.worker()(check) == (True, True, True, True)


def test_one_array_of_a_dict_keeps_the_mapping_alive(box, device):
    worker = box.worker()
    worker(lambda: ml.put("name", {"a": pattern(9), "b": pattern(MiB)}, device=device) and None)
    worker(lambda: hold("part", ml.get("name")["b"][:1000]))
    worker(lambda: ml.delete("name") or ml._internal.default.connected().close())
    assert worker(lambda: has_pattern(held("part")))
    worker(drop)
    box.wait_for_used(0)


def test_a_numpy_array_cannot_be_made_writable(box):
    client = box.client()
    client.put("name", np.zeros(3))
    array = client.get("name")
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True


@pytest.mark.gpu_first
def test_a_write_through_a_readers_mapping_reaches_nobody_else(box, device):
    reader, writer = box.worker(), box.worker(fresh=True)
    reader(lambda: ml.put("name", pattern(MiB), device=device) and None)

    def write():
        import ctypes

        array = ml.get("name")
        if device == "cpu":
            ctypes.memset(array.ctypes.data, 0, 8)
            later = ml.open("name").view(), ml.get("name")
            return not array[:8].any() and all(map(has_pattern, later))
        from cuda.bindings import driver

        status, *_ = driver.cuMemsetD8(array.data.ptr, 0, 8)
        return bool(status or driver.cuCtxSynchronize()[0])

    assert writer(write)
    assert reader(lambda: has_pattern(ml.get("name")))


def test_a_stray_write_does_not_reach_the_next_value_in_the_same_memory(box):
    client = box.client()
    for seed in range(3):
        client.put("name", pattern(2 * MiB, seed))
        assert has_pattern(client.get("name"), seed)
        np.add.at(client.get("name"), [0, MiB], 1)
        client.delete("name")


# Layouts come from peers


def create(box, array, size=8):
    layout = Layout(arrays=[array])
    request = CreateBufferRequest(name="name", size_bytes=size, layout=layout, publish=True)
    box.daemon.call("CreateBuffer", request)


@pytest.mark.parametrize(
    "array",
    [
        Array(dtype="float32", shape=[3]),
        Array(dtype="float32", shape=[1]),
        Array(dtype="float32", shape=[-1, -2]),
        Array(dtype="float32", shape=[2**62, 4, 2]),
        Array(dtype="float32", shape=[3], offset_bytes=-4),
        Array(dtype="object", shape=[1]),
        Array(dtype="float32", shape=[2], strides_bytes=[8]),
        Array(dtype="float32", shape=[2], strides_bytes=[-4]),
        Array(dtype="float32", shape=[2], strides_bytes=[4, 4]),
        Array(dtype="float32", shape=[2], part=1),
    ],
    ids=[
        *("too long", "too short", "negative", "overflowing", "before the start", "unknown"),
        *("striding past the end", "striding backwards", "too many strides", "in a part"),
    ],
)
def test_a_layout_that_does_not_match_the_size_is_refused(box, array):
    with pytest.raises(ValueError, match="layout"):
        create(box, array)
    assert box.client().list_buffers() == []
    assert box.used() == 0


@pytest.mark.parametrize(
    "dtype",
    [
        '"O"',
        '{"names": ["a"], "formats": ["O"]}',
        '"<f4"',
        '{"base": 3}',
        "{",
        '"' + pickle.dumps(print, 0).hex() + '"',
    ],
    ids=["objects", "a field", "too small", "no shape", "not JSON", "a pickle"],
)
def test_a_reader_refuses_a_dtype_that_is_not_plain_data_of_the_right_size(box, dtype):
    create(box, Array(dtype=dtype, item_size_bytes=8, shape=[1]))
    client = box.client()
    with pytest.raises(ValueError, match="dtype"):
        client.get("name")
    assert client.open("name").view().size == 8


# PyTorch on the host


@pytest.mark.pytorch
def test_what_numpy_put_torch_gets_and_the_reverse(box):
    client, worker, value = box.client(), box.worker(), samples(EVERYWHERE + FP8)
    client.put("arrays", value)

    def put_as_tensors():
        ml.put("tensors", ml.get("arrays", like="torch"))
        return [(str(each.dtype), tuple(each.shape)) for each in ml.get("tensors").values()]

    described = worker(put_as_tensors)
    assert described == [(f"torch.{array.dtype}", array.shape) for array in value.values()]
    assert_same(client.get("tensors", like="numpy"), value)


@pytest.mark.pytorch
def test_tensors_that_are_not_plain_memory_come_back_equal(box):
    def check():
        import torch

        grid, waves = torch.arange(12.0).reshape(3, 4), torch.tensor([1 + 2j, 3 - 4j])
        value = {
            "grid": grid,
            "turned": grid.T,
            "strided": grid[1:, ::2],
            "expanded": grid[0].expand(3, 4),
            "parameter": torch.nn.Parameter(grid.bfloat16()),
            "waves": waves,
            "conjugate": waves.conj(),
            "negative": waves.conj().imag,
            "one negative": waves.conj().imag[:1],
            "one positive": waves.imag[:1],
        }
        ml.put("name", value)
        got = ml.get("name")
        return [key for key in value if not torch.equal(got[key], value[key])]

    assert box.worker()(check) == []


@pytest.mark.pytorch
def test_dtypes_that_torch_lacks_are_refused(box):
    def check():
        ml.put("name", np.zeros(2, ">f4"))
        with pytest.raises(ValueError, match="PyTorch has no dtype"):
            ml.get("name", like="torch")
        with pytest.raises(ValueError, match="cannot address"):
            ml.get("name", like="cupy")

    box.worker()(check)


@pytest.mark.pytorch
def test_a_host_tensor_is_copied_on_write_for_that_call_alone(box, transport):
    def check():
        import torch

        buffer = ml.put("name", torch.zeros(100_000))
        first, second = ml.get("name"), ml.get("name")
        first += 1
        buffer.view(like="torch").fill_(9)
        sums = [each.sum().item() for each in (first, second, ml.get("name"))]
        ml.get("name", writable=True).fill_(2)
        return sums, ml.get("name").sum().item()

    assert box.worker()(check) == ([100_000, 0, 0], 200_000)


@pytest.mark.pytorch
def test_each_array_of_a_dict_keeps_its_kind_and_each_tensor_has_its_own_storage(box):
    def check():
        import torch

        ml.put("name", {"array": np.ones(1000), "tensor": torch.ones(4)})
        array, tensor = ml.get("name").values()
        return type(array), array.flags.writeable, tensor.untyped_storage().nbytes()

    assert box.worker()(check) == (np.ndarray, False, 16)


# CuPy


def test_what_numpy_put_cupy_gets_and_the_reverse(box):
    client, value = box.client(), samples(EVERYWHERE)

    def through_the_gpu():
        import cupy

        ml.put("arrays", value, device="gpu0")
        arrays = ml.get("arrays")
        assert {type(array) for array in arrays.values()} == {cupy.ndarray}
        assert ml.put("copy", arrays).device == "gpu0"
        ml.put("back", ml.get("copy"), device="cpu")
        with pytest.raises(ValueError, match="cannot address"):
            ml.get("copy", like="numpy")

    box.worker()(through_the_gpu)
    assert_same(client.get("back"), value)


def test_a_gpu_holds_any_dtype_and_cupy_gives_it_back(box):
    value = {key: array for key, array in samples(FP8 + NUMPY_ONLY).items() if array.size == 30}

    def check():
        for array in value.values():
            ml.put("name", array, device="gpu0", replace=True)
            got = on_host(ml.get("name"))
            native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
            assert (got.dtype, got.shape) == (native.dtype, native.shape)
            if native is array:
                assert got.tobytes() == array.tobytes()
            else:  # Converting it does not keep the bytes between its fields.
                assert repr(got) == repr(native)

    assert not all(array.dtype.isnative for array in value.values())
    box.worker()(check)


@pytest.mark.parametrize("target", ["gpu0", "cpu"])
def test_put_waits_for_the_producers_stream(box, target):
    def produce():
        import cupy

        array = fill(cupy.empty(MiB, "uint8"))
        cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            array.data.memset_async(7, MiB, stream)
            ml.put("name", array, device=target)
        hold("pending", (array, stream))

    box.worker()(produce)
    assert box.worker()(lambda: set(on_host(ml.get("name")).tolist())) == {7}


def test_publish_waits_for_the_writes_on_every_stream(box):
    def produce():
        import cupy

        buffer, stream = ml.create("name", MiB, "gpu0"), cupy.cuda.Stream(non_blocking=True)
        view = buffer.view()
        view.data.memset_async(7, MiB, stream)
        buffer.publish()
        hold("pending", (view, stream))

    box.worker()(produce)
    assert box.worker()(lambda: set(on_host(ml.get("name")).tolist())) == {7}


@pytest.mark.standin
def test_a_value_stays_on_its_own_gpu_unless_it_is_sent_to_another(box):
    def check():
        import cupy

        here = fill(cupy.empty(1000, "uint8"))
        with cupy.cuda.Device(1):
            there = fill(cupy.empty(1000, "uint8"))
        ml.put("there", there)
        ml.put("both", {"here": here, "there": there}, device="gpu1")
        got = [ml.get("there"), *ml.get("both").values()]
        return [(array.device.id, has_pattern(array)) for array in got]

    assert box.worker()(check) == [(1, True)] * 3
    assert box.used("gpu0") == 0


@pytest.mark.real_gpu
def test_a_cupy_array_that_is_not_contiguous_comes_back_equal(box):
    def check():
        import cupy

        with cupy.cuda.Stream(non_blocking=True):
            ml.put("name", cupy.arange(24).reshape(4, 6).T[::2])
        return (ml.get("name") + 1).get()

    assert np.array_equal(box.worker()(check), np.arange(24).reshape(4, 6).T[::2] + 1)


def test_a_field_called_mask_and_a_swapped_bfloat16(box):
    import ml_dtypes

    client = box.client()
    swapped = np.dtype(ml_dtypes.bfloat16).newbyteorder()
    for array in (
        np.rec.fromrecords([(1, 2)], names="mask,x"),
        np.arange(4, dtype="u2").view(swapped),
    ):
        client.put("name", array, replace=True)
        got = client.get("name")
        assert (got.dtype, got.tobytes()) == (array.dtype, array.tobytes())
