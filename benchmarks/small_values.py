"""A million values of 100 bytes, against a tenth as many."""

import os
import random
import signal
import subprocess
import sys
import time

import psutil

import memlease as ml
import rig
from figures import Figure, Findings, GiB, Median, ratio

_SIZE = 100
_GETS = 100_000


def run(quick: bool) -> Findings:
    few, many = (300, 3000) if quick else (100_000, 1_000_000)
    rounds = [{count: _measure(count) for count in (few, many)} for _ in range(1 if quick else 5)]

    def median(count: int, what: str) -> float:
        return Median.of(each[count][what] for each in rounds)

    figures = [
        ratio(
            f"{what}, for each value: among {many:,} / among {few:,}",
            median(many, what),
            median(few, what),
            ("at most", 1.5),
        )
        for what in ("put", "get", "restart")
    ]
    overhead = median(many, "bytes") - _SIZE
    figures.append(Figure(f"overhead of each of {many:,} values", overhead, "B", ("under", 300)))
    listing = median(few, "ls")
    figures.append(Figure(f"`memlease ls` of {few:,} values", listing, "s", ("under", 2)))
    note = (
        "Gets are in random order. A restart lasts from SIGKILL to the first get. The overhead is "
        "the charged memory and the growth of the daemon's and the client's private memory."
    )
    return Findings("many small values", figures, note)


def _measure(count: int) -> dict[str, float]:
    names = [f"value-{index}" for index in range(count)]
    value, wanted = os.urandom(_SIZE), random.Random(0).choices(names, k=min(_GETS, count))
    with rig.daemon(cpu_capacity=2 * GiB) as daemon, ml.Client(daemon.address) as client:
        before = _private_bytes(daemon.pid) + _private_bytes(os.getpid())
        start = time.perf_counter()
        for name in names:
            client.put(name, value)
        put = (time.perf_counter() - start) / count
        grown = _private_bytes(daemon.pid) + _private_bytes(os.getpid()) - before
        charged = client.stats()["devices"][0]["usedBytes"]

        with ml.Client(daemon.address) as reader:
            start = time.perf_counter()
            if not all(reader.get(name) == value for name in wanted):
                raise AssertionError("a value came back changed")
            get = (time.perf_counter() - start) / len(wanted)

        start = time.perf_counter()
        if count <= _GETS:
            command = [sys.executable, "-m", "memlease_server", "ls", "--address", daemon.address]
            if subprocess.check_output(command).count(b"\n") != count + 1:
                raise AssertionError("the listing is incomplete")
        listing = time.perf_counter() - start

        old, start = psutil.Process(daemon.pid), time.perf_counter()
        old.send_signal(signal.SIGKILL)
        old.wait()
        with ml.Client(daemon.address) as reader:
            reader.get(names[-1])
            restart = (time.perf_counter() - start) / count
            if reader.stats()["bufferCount"] != count:
                raise AssertionError("the restart lost values")
    size = (charged + grown) / count
    return {"put": put, "get": get, "restart": restart, "ls": listing, "bytes": size}


def _private_bytes(pid: int) -> int:
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared
