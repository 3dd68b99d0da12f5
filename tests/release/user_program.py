"""A user's program, for a strict mypy and for the oldest releases of the dependencies.

It reaches the libraries that the demo does not. Each ignored error is one that mypy must see.
"""

import sys
import urllib.request
from typing import TYPE_CHECKING, assert_type

import numpy

import memlease as ml

if TYPE_CHECKING:
    assert_type(ml.alloc("1MiB"), ml.Block)
    assert_type(ml.alloc("1MiB", failsafe=True), ml.Block | None)
    assert_type(ml.Client().alloc(1), ml.Block)
    assert_type(ml.region("weights"), ml.Region)
    assert_type(ml.Group("all", 1, 0).all_gather(b""), list[bytes])
    assert_type(ml.device.get_mem_status_bytes(), tuple[int, int])
    assert_type(ml.dtr.budget("1GiB").report().peak_bytes, int)
    ml.dtr.eviction_threshold = "2GB"
    print(ml.put(name=1, value=b""))  # type: ignore[arg-type]
    print(ml.allocate)  # type: ignore[attr-defined]
    print(ml.device.os)  # type: ignore[attr-defined]

address, metrics = sys.argv[1:]
for transport in "local", "grpc":
    with ml.connect(address, transport=transport):
        value = {"ones": ml.zeros(4, "bfloat16", "cpu") + 1, "counts": numpy.arange(4)}
        buffer = assert_type(ml.put("value", value, replace=True), ml.Buffer)
        buffer.swap_out()
        assert [each.tolist() for each in ml.get("value").values()] == [[1] * 4, [0, 1, 2, 3]]
        with ml.numpy.install():
            assert numpy.ones(1 << 20).nbytes and ml.device.get_max_allocated_memory() >= 8 << 20
        try:
            ml.alloc("1PiB", "cpu")
        except ml.OutOfMemoryError as error:
            assert assert_type(error.requested_bytes, int) == 1 << 50
        else:
            raise AssertionError("a petabyte was granted")

with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(metrics) as page:
    assert b"memlease_buffers 1.0" in page.read()
