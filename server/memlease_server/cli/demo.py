"""`memlease demo`: workers share, swap, run out of memory and die, under a temporary daemon.

`_narrate` runs in the main process and `_work` in each worker. They keep in step through a barrier,
so both must call it the same number of times.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from typing import Any

import numpy

import memlease as ml
from memlease_common.units import format_size

_WORKERS = 3
_CAPACITY = 160 << 20
_LAYER = 16 << 20
_BATCH = 56 << 20  # Two batches fit beside the model, but three do not.
_LEAK = 96 << 20
_TIMEOUT = 60.0
_MEMLEASE = sys.executable, "-P", "-m", "memlease_server"


def run_demo() -> None:
    for name in [name for name in os.environ if name.startswith("MEMLEASE_")]:
        del os.environ[name]  # They are the settings of the user's own daemon and workers.
    with _temporary_daemon() as address, ml.connect(address):
        device = _choose_device()
        spawn = multiprocessing.get_context("spawn")
        workers = [
            spawn.Process(target=_work, args=(address, device, n), name=f"rank {n}", daemon=True)
            for n in range(_WORKERS)
        ]
        for worker in workers:
            worker.start()
        _narrate(device, workers, ml.Group("demo", _WORKERS + 1, _WORKERS))
        print("\n5. Afterwards, `memlease events` says what happened")
        command = [*_MEMLEASE, "events", "--runtime-dir", address]
        for line in subprocess.check_output(command, text=True).splitlines():
            _quote(line)
    print("\nEvery array was checked, and every byte was right.")


def _narrate(device: str, workers: list[Any], group: ml.Group) -> None:
    print("\n1. Workers share one copy of a value")
    model = {"name": "tiny", "layers": [{"weight": _pattern(_LAYER, n)} for n in range(2)]}
    ml.put("model", model, device=device)
    group.barrier(_TIMEOUT)
    _say(f"{_WORKERS} workers called ml.get('model'), and each got a dict of layers of arrays.")
    _say(f"A copy each would take {_total('leases', 'mappedBytes')}. Memory in use is {_used()}.")

    print("\n2. The daemon keeps more data than fits")
    batches = [ml.put(f"batch {n}", _pattern(_BATCH, n), device=device) for n in range(3)]
    _say(f"This process put {format_size(3 * _BATCH)} more, in three batches.")
    tier = batches[0].state
    for n in reversed(range(3)):
        _check(ml.get(f"batch {n}"), n)
    _say(f"The oldest moved to {tier} to make room, and ml.get brought it back.")
    for batch in batches:
        ml.delete(batch.name)

    print("\n3. An out-of-memory error names the holder")
    group.barrier(_TIMEOUT)
    group.barrier(_TIMEOUT)
    leaker = workers.pop(0)
    _say(f"Rank 0, which is pid {leaker.pid}, leaked memory. This process then asked for some:")
    with _shown(ml.OutOfMemoryError):
        ml.alloc(_BATCH, device)

    print("\n4. A killed worker's memory comes back, and the barrier names the worker")
    before = _used()
    leaker.kill()
    _say("Rank 0 got SIGKILL. The others were waiting for it at a barrier, which raised:")
    with _shown(ml.BarrierError):
        group.barrier(_TIMEOUT)
    ml.alloc(_BATCH, device, timeout=_TIMEOUT).free()
    ml.release_all(device)
    _say(f"Memory in use fell from {before} to {_used()}, and the same request succeeded.")
    for worker in workers:
        worker.join(_TIMEOUT)
        _require(worker.exitcode == 0, f"worker {worker.pid} failed")
    ml.delete("model")


def _work(address: str, device: str, rank: int) -> None:
    ml.connect(address)
    group = ml.Group("demo", _WORKERS + 1, rank)
    model = ml.get("model", timeout=_TIMEOUT)
    group.barrier(_TIMEOUT)
    group.barrier(_TIMEOUT)  # Before this barrier, the main process fills the device.
    _leaked = ml.alloc(_LEAK, device, timeout=_TIMEOUT) if rank == 0 else None
    group.barrier(_TIMEOUT)
    if rank == 0:
        time.sleep(_TIMEOUT)  # It is killed here.
    with contextlib.suppress(ml.BarrierError):
        group.barrier(_TIMEOUT)
    for n, layer in enumerate(model["layers"]):
        _check(layer["weight"], n)


def _say(text: str, first: str = "   ", rest: str = "   ") -> None:
    print(textwrap.fill(text, 100, initial_indent=first, subsequent_indent=rest), flush=True)


def _quote(text: str) -> None:
    _say(text, "   | ", "   |     ")


@contextlib.contextmanager
def _shown(expected: type[ml.Error]) -> Iterator[None]:
    try:
        yield
    except expected as error:
        _quote(f"{expected.__name__}: {error}")
    else:
        _require(False, f"there was no {expected.__name__}")


def _total(rows: str, field: str) -> str:
    return format_size(sum(row[field] for row in ml.stats()[rows]))


def _used() -> str:
    return _total("devices", "usedBytes")


def _pattern(size: int, seed: int) -> Any:
    return numpy.frombuffer(numpy.random.default_rng(seed).bytes(size), "uint8")


def _check(array: Any, seed: int) -> None:
    on_host = array.get() if hasattr(array, "get") else array
    _require(bool((on_host == _pattern(array.size, seed)).all()), "an array has the wrong bytes")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ml.Error(f"the demo failed: {problem}")


def _choose_device() -> str:
    gpus = [device["uuid"] for device in ml.stats()["devices"] if device["uuid"]]
    limit = f"The demo's own daemon may hand out {format_size(_CAPACITY)}."
    if gpus and importlib.util.find_spec("cupy"):
        print(f"Using the GPU {gpus[0]}. {limit}")
        return str(gpus[0])
    print(f"Using the host: {'CuPy is not installed' if gpus else 'no GPU is usable'}. {limit}")
    return "cpu"


@contextlib.contextmanager
def _temporary_daemon() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="memlease-demo-", dir="/var/tmp") as directory:
        command = [*_MEMLEASE, "serve", "--idle-exit", "10"]
        command += ["--runtime-dir", directory, "--swap-dir", directory]
        command += [f"--{kind}-capacity={_CAPACITY}" for kind in ("cpu", "gpu")]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
            try:
                for line in daemon.stderr or ():
                    if " serving at " in line:
                        break
                    if " INFO " not in line:
                        print(line, end="", file=sys.stderr)
                _require(daemon.poll() is None, "its daemon did not start")
                yield directory
            finally:
                daemon.terminate()
