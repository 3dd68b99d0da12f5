"""Runs the measurements of `on_gpu` on the machine's GPU, or over the stand-in if it has none."""

import dataclasses
import os
import subprocess

import on_gpu
import rig
from figures import Figure, Findings, GiB
from remote import Remote

_TITLE = "allocate, share and swap on a GPU"
_CAPACITY = 2 * GiB


def run(quick: bool) -> Findings:
    if not os.environ.get("BENCHMARK_STAND_IN") and (name := real_gpu()):
        return Findings(_TITLE, _measure({}, quick), f"GPU and driver: {name}.")
    with rig.stand_in_gpu(2 * _CAPACITY) as env:
        figures = [dataclasses.replace(each, target=None) for each in _measure(env, quick=True)]
    note = (
        "THESE ARE NOT GPU FIGURES. They come from the quick form over the stand-in driver, "
        "and show only that the benchmarks run. `make gpu-check` takes real ones."
    )
    return Findings(_TITLE, figures, note)


def _measure(env: dict[str, str], quick: bool) -> list[Figure]:
    with (
        rig.daemon(env, gpu_capacity=_CAPACITY, pinned_capacity=_CAPACITY) as daemon,
        Remote(on_gpu.Worker, daemon.address, quick, env=env) as worker,
    ):
        return [*worker.warm(), *worker.growth(), *worker.get(), *worker.swap()]


def real_gpu() -> str | None:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    return "; ".join(dict.fromkeys(answer.splitlines()))
