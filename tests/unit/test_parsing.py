"""Sizes, device names, errors on the wire, and the machine's memory limit."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import memlease as ml
from memlease_common import errors
from memlease_common.devices import DeviceName, Kind, parse_device
from memlease_common.drivers.ram import host_memory
from memlease_common.units import format_size, parse_size
from memlease_server.cli.durations import parse_duration

UUID = "GPU-0123abcd-0123-4567-89ab-0123456789ab"


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (0, 0),
        (np.int64(7), 7),
        ("0", 0),
        ("1024", 1024),
        ("100B", 100),
        ("0.5b", 0),
        ("1.5KB", 1536),
        ("1.5GiB", 3 << 29),
        (".5GB", 1 << 29),
        ("2G", 2 << 30),
        ("8Gi", 8 << 30),
        ("512mi", 512 << 20),
        (" 8 gb\r\n", 8 << 30),
        ("1TB", 1 << 40),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text",
    [
        "-1GB",
        "1,024MB",
        "1_000MB",
        "1e3MB",
        "1.2.3MB",
        "1TB 5MB",
        "8Gbit",
        "2.GB",
        "0.5",
        "GB",
        "1iB",
        "\u0663",
    ],
)
def test_text_that_is_not_a_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


@given(st.integers(0, 2**60))
def test_a_size_reads_back_as_it_is_shown(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.006)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        *((name, DeviceName(Kind.CPU)) for name in ("cpu", "cpu0", "cpux", "CPU ", "cpu0:3")),
        *((name, DeviceName(Kind.GPU)) for name in ("gpu0", "gpux", "cuda", "cuda:0")),
        ("cpu_pinned", DeviceName(Kind.PINNED)),
        ("cpu_shared", DeviceName(Kind.SHARED)),
        ("gpu1:2", DeviceName(Kind.GPU, 1)),
        ("cuda:3", DeviceName(Kind.GPU, 3)),
        ("xpux", DeviceName(Kind.ANY)),
        (UUID, DeviceName(Kind.GPU, uuid=UUID)),
    ],
)
def test_device_names(name, meaning):
    assert parse_device(name) == meaning


@pytest.mark.parametrize("name", ["", "gpu", "gpu:1", "gpu-1", "cuda0", "cpu0:", "gpu4294967296"])
def test_text_that_is_not_a_device(name):
    with pytest.raises(ValueError, match="is not a device name"):
        parse_device(name)


def test_every_error_has_the_reason_and_status_that_the_protocol_lists():
    proto = (Path(__file__).parents[2] / "proto/memlease/v1/local.proto").read_text()
    listed = dict(re.findall(r"^//   ([A-Z_]+) +([A-Z_]+)", proto, re.MULTILINE))
    public = [getattr(ml, name) for name in ml.__all__ if name.endswith("Error")]
    assert {kind._reason: kind._status for kind in [*public, errors.InvalidArgumentError]} == listed
    assert len(set(listed.values())) == len(listed)
    for kind in public:
        misleading = kind("not found: out of memory")
        assert type(errors.from_wire(kind._reason, "x", misleading._metadata())) is kind
    assert type(errors.from_wire("FROM_THE_FUTURE", "x", {})) is ml.Error


@pytest.mark.parametrize(
    "error",
    [
        ml.OutOfMemoryError("full", "quota", 3, 2, [errors.Holder(1, "t", buffer="b")], [9]),
        ml.BarrierError("broken", [1, 3]),
    ],
)
def test_an_error_keeps_its_details_on_the_wire_and_in_a_pickle(error):
    sent = errors.from_wire(error._reason, str(error), error._metadata())
    assert vars(sent).pop("_is_response")
    for copy in sent, pickle.loads(pickle.dumps(error)):
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "4096"}),
        ("0::/elsewhere", {"memory.max": "4096"}),
        ("3:cpu:/\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "4096"}),
    ],
)
def test_the_least_limit_of_the_cgroup_counts(tmp_path, membership, files):
    for name, text in {**files, "cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert host_memory(tmp_path / "cgroup", tmp_path) == 4096
    assert host_memory(tmp_path / "none", tmp_path) > 1 << 28


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("90s", 90), ("1h30m", 5400), (" 2 Weeks ", 1209600), ("1.5 hrs", 5400), ("0", 0)],
        *[("1 day, 2 hours and 5 min", 93900), ("7D", 604800), ("250ms", 0.25), ("1H30M", 5400)],
        ("1y", 365 * 86400),
    ],
)
def test_a_duration_is_read_as_people_type_it(text, seconds):
    assert parse_duration(text, "it") == seconds


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        *[("7", "add a unit"), ("3M", "months"), ("9999d", "three years"), ("", "such as")],
        *[("-1h", "such as"), ("1h30", "such as"), ("1,5h", "such as"), ("2 months", "such as")],
    ],
)
def test_an_ambiguous_duration_is_refused(text, hint):
    with pytest.raises(ValueError, match=hint):
        parse_duration(text, "it")
