"""`memlease demo`: worker processes allocate, share and swap memory under a temporary daemon.

`_narrate` runs in the main process and `_work` in each worker. They keep in step through a barrier,
so both must call it the same number of times.
"""

import contextlib
import importlib.util
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy

import memlease as ml
from memlease_common.units import format_size

_WORKERS = 3
_SIZE = 32 << 20
_MODEL = 48 << 20
_CAPACITY = 208 << 20  # This leaves room for one model beside the other arrays, but not for two.
_TIMEOUT = 60.0
_LOOPBACK = "127.0.0.1"


def run_demo() -> None:
    with _temporary_daemon() as address, ml.Client(address) as client:
        device = _choose_device(client)
        port = ml.create_mm_server(_LOOPBACK, 0)
        spawn = multiprocessing.get_context("spawn")
        workers = [
            spawn.Process(target=_work, args=(address, device, port, rank), daemon=True)
            for rank in range(_WORKERS)
        ]
        for worker in workers:
            worker.start()
        _narrate(client, workers, _barrier_for(port, rank=_WORKERS))
    print("Every byte was checked, and every byte was right.")


def _narrate(client: ml.Client, workers: list[Any], barrier: Callable[[], None]) -> None:
    def used() -> int:
        return sum(device["usedBytes"] for device in client.stats()["devices"])

    def report(step: str, text: str) -> None:
        print(f"  {step:<9}{text:<66}used: {format_size(used())}", flush=True)

    size = format_size(_SIZE)
    barrier()
    report("allocate", f"{_WORKERS} workers each filled {size} from a heap of their own")
    report("barrier", "the workers and this process waited for each other at a barrier")
    barrier()
    barrier()
    report("share", f"one worker put {size} of weights, and all read the same copy")

    weights = client.open("weights")
    weights.swap_out()
    report("swap", f"the weights were swapped out to {weights.state}")
    weights.swap_in()
    barrier()
    barrier()
    report("swap", "the weights were swapped in, and all workers read them again")

    # One barrier starts the step, one follows each worker's load, and one ends the step.
    for _ in range(1 + _WORKERS + 1):
        barrier()
    model, room = format_size(_MODEL), format_size(_CAPACITY - (_WORKERS + 1) * _SIZE)
    report("turns", f"each worker ran a {model} model in turn, in the {room} left")
    before, victim, start = used(), workers.pop(), time.monotonic()
    victim.kill()
    while used() > before - _SIZE:
        _require(time.monotonic() < start + _TIMEOUT, "the killed worker's memory was not freed")
        time.sleep(0.001)
    took = (time.monotonic() - start) * 1000
    report("kill", f"pid {victim.pid} got SIGKILL, and its memory was freed in {took:.0f} ms")

    client.put("done", b"")
    for worker in workers:
        worker.join(_TIMEOUT)
        _require(worker.exitcode == 0, f"worker {worker.pid} failed")
    client.delete("weights")
    client.delete("done")
    report("finish", "the other workers found their data intact, and exited")


def _work(address: str, device: str, port: int, rank: int) -> None:
    ml.connect(address)
    barrier = _barrier_for(port, rank)
    mine = _filled(_SIZE, device, rank)
    barrier()
    barrier()
    if rank == 0:
        ml.put("weights", _pattern(_SIZE, _WORKERS), device=device)
    _check(ml.get("weights", timeout=_TIMEOUT), _WORKERS)
    barrier()
    barrier()  # Between these two barriers, the main process swaps the weights out and in.
    _check(ml.get("weights"), _WORKERS)
    barrier()
    barrier()
    _take_turns(device, rank, barrier)
    barrier()
    ml.get("done", timeout=_TIMEOUT)
    _check(mine, rank)


def _take_turns(device: str, rank: int, barrier: Callable[[], None]) -> None:
    """Load a model into a region, and use it twice. Only one worker's model fits at a time."""
    region = ml.region("model", device)
    held = ml.get("weights")  # While this view exists, the daemon can evict only the models.
    for loader in range(_WORKERS):
        if loader == rank:
            with region:
                model = _filled(_MODEL, device, rank)
            region.park()
        barrier()
    for _ in range(2):
        with region.awake():
            _check(model, rank)
    region.sleep(discard=True)
    del held


def _filled(size: int, device: str, seed: int) -> Any:
    array = ml.empty(size, "uint8", device)
    if device == "cpu":
        array[:] = _pattern(size, seed)
    else:
        array.set(_pattern(size, seed))
    return array


def _barrier_for(port: int, rank: int) -> Callable[[], None]:
    return lambda: ml.group_barrier(_LOOPBACK, port, _WORKERS + 1, rank, timeout=_TIMEOUT)


def _pattern(size: int, seed: int) -> Any:
    return numpy.frombuffer(numpy.random.default_rng(seed).bytes(size), "uint8")


def _check(array: Any, seed: int) -> None:
    on_host = array.get() if hasattr(array, "get") else array
    _require(bool((on_host == _pattern(array.size, seed)).all()), "an array has the wrong bytes")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ml.Error(f"the demo failed: {problem}")


def _choose_device(client: ml.Client) -> str:
    gpus = [device["uuid"] for device in client.stats()["devices"] if device["uuid"]]
    if gpus and importlib.util.find_spec("cupy"):
        print(f"Using the GPU {gpus[0]}.")
        return str(gpus[0])
    print("Using the host: " + ("CuPy is not installed." if gpus else "there is no usable GPU."))
    return "cpu"


@contextlib.contextmanager
def _temporary_daemon() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="memlease-demo-", dir="/var/tmp") as directory:
        command = [sys.executable, "-P", "-m", "memlease_server", "serve", "--idle-exit", "10"]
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
