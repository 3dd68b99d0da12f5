"""Workers that each get a model at the same moment, and the memory that they then hold."""

import gc
import hashlib
import multiprocessing
import os
import re
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from figures import KiB

WORKERS = 4
_TIMEOUT = 300
_MAPPING = re.compile(r"^(\w+)-(\w+) \S+ \S+ \S+ (\d+).*?^Pss: +(\d+) kB", re.MULTILINE | re.DOTALL)


class Outcome(NamedTuple):
    load: float  # Seconds until the slowest worker has the model,
    ready: float  # and until it has its first output.
    copies: float  # The PSS of the mappings that hold weights, over the size of the weights.
    total_pss: int
    logits: str  # A digest.


class _Report(NamedTuple):
    load: float
    ready: float
    logits: str
    weights: dict[int, int]  # Sizes by address.


def run_workers(daemon_pid: int, obtain: Callable[[], Any]) -> Outcome:
    """The workers are forks, which spares each of them the seconds of importing PyTorch."""
    gc.collect()
    gc.freeze()  # Or a worker's first collection would copy every page of its parent's objects.
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(WORKERS, timeout=_TIMEOUT)
    workers = {}
    try:
        for _ in range(WORKERS):
            ours, theirs = context.Pipe()
            workers[ours] = context.Process(target=_work, args=(obtain, barrier, theirs))
            with theirs:
                workers[ours].start()
        return _sum_up({worker.pid: pipe.recv() for pipe, worker in workers.items()}, daemon_pid)
    finally:
        gc.unfreeze()
        for worker in workers.values():
            worker.kill()
            worker.join()


def _work(obtain: Callable[[], Any], barrier: Barrier, parent: Connection) -> None:
    barrier.wait()
    start = time.perf_counter()
    model = obtain()
    load = time.perf_counter() - start
    barrier.wait()  # So that one worker's forward does not slow another's load.
    start = time.perf_counter()
    with torch.inference_mode():
        logits = model(torch.tensor([[0]])).logits
        ready = load + time.perf_counter() - start
        for weight in model.parameters():
            weight.sum()  # A forward leaves some rows unread, and so out of the PSS.
    digest = hashlib.sha256(logits.float().numpy()).hexdigest()
    weights = {weight.data_ptr(): weight.nbytes for weight in model.parameters()}
    parent.send(_Report(load, ready, digest, weights))
    time.sleep(_TIMEOUT)  # It holds the model while its parent looks.


def _sum_up(reports: dict[int, _Report], daemon_pid: int) -> Outcome:
    (logits,) = {report.logits for report in reports.values()}
    weights = next(iter(reports.values())).weights
    held = sum(_pss_at(pid, report.weights) for pid, report in reports.items())
    if all(report.weights == weights for report in reports.values()):
        held += _pss_at(os.getpid(), weights)  # They may be the parent's, which has its share.
    everyone = [*reports, os.getpid(), daemon_pid, psutil.Process(daemon_pid).ppid()]
    return Outcome(
        load=max(report.load for report in reports.values()),
        ready=max(report.ready for report in reports.values()),
        copies=held / sum(weights.values()),
        total_pss=sum(psutil.Process(pid).memory_full_info().pss for pid in everyone),
        logits=logits,
    )


def _pss_at(pid: int, addresses: dict[int, int]) -> int:
    """Of the mappings that hold any of these addresses, and of others of the same files."""
    mappings = _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_text())
    holding = {
        (start, inode)
        for start, end, inode, _ in mappings
        if any(int(start, 16) <= address < int(end, 16) for address in addresses)
    }
    files = {inode for _, inode in holding} - {"0"}
    return sum(
        int(pss) * KiB
        for start, _, inode, pss in mappings
        if (start, inode) in holding or inode in files
    )
