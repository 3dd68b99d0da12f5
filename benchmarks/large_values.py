"""A nested state dict and a DataFrame, put and then got, against Ray's object store."""

import contextlib
import importlib.metadata
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import environments
import rig
from figures import Findings, GiB, MiB, duration, ratio, size_text
from remote import Remote

_CAPACITY = 4 * GiB
# Without this, Ray copies each tensor into its pickle, and out of it again.
_RAY = {"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1", "PYTHONWARNINGS": "ignore"}


def run(quick: bool) -> Findings:
    size, figures, versions = 8 * MiB if quick else GiB, [], {}
    with contextlib.ExitStack() as stack:
        stores = {"memlease": stack.enter_context(Remote(memlease))}
        if not quick:
            stores["Ray"] = stack.enter_context(Remote(ray, python=environments.ray(), env=_RAY))
            versions = {"ray": stores["Ray"].version("ray")}
        for kind in _VALUES:
            rounds = {name: partial(each.put_and_get, kind, size) for name, each in stores.items()}
            times, title = rig.interleave(rounds, 1 if quick else 9), f"{kind} of {size_text(size)}"
            figures += [duration(f"{title}: {name}", each) for name, each in times.items()]
            if not quick:
                figures.append(ratio(f"{title}: memlease / Ray", *times.values(), ("under", 1)))
    return Findings("put and get a large value", figures, versions=versions)


def _state_dict(size: int) -> Any:
    """The weights and Adam's state of a model with 256 tensors."""
    import torch

    def tensor() -> Any:
        return torch.ones(size // 4 // 768 + 1)

    state = {
        index: {"step": torch.ones(()), "exp_avg": tensor(), "exp_avg_sq": tensor()}
        for index in range(256)
    }
    model = {f"layers.{index}.weight": tensor() for index in range(256)}
    return {"model": model, "optimizer": {"state": state, "param_groups": [{"lr": 1e-3}]}}


def _frame(size: int) -> Any:
    """Twelve columns of floats, two of integers and one of text."""
    import pandas as pd

    rows = size // 128
    columns: dict[str, Any] = {f"x{index}": np.ones(rows) for index in range(12)}
    columns |= {"id": np.arange(rows), "group": np.arange(rows) % 100}
    return pd.DataFrame(
        columns | {"label": pd.array(["8 bytes."], "str").take(np.zeros(rows, int))}
    )


_VALUES = {
    "a nested state dict": (_state_dict, lambda value: value["model"]["layers.255.weight"][-1]),
    "a DataFrame": (_frame, lambda value: value["x11"].iloc[-1]),
}


class Store:
    def __init__(self, put: Any, get: Any, delete: Any) -> None:
        self._put, self._get, self._delete = put, get, delete
        self._made: dict[str, Any] = {}
        self.version = importlib.metadata.version

    def put_and_get(self, kind: str, size: int) -> float:
        make, last = _VALUES[kind]
        if kind not in self._made:
            self._made = {kind: make(size)}
        start = time.perf_counter()
        handle = self._put(self._made[kind])
        value = self._get(handle)
        seconds = time.perf_counter() - start
        if last(value) != 1:
            raise AssertionError("the value came back changed")
        del value
        self._delete(handle)
        return seconds


@contextlib.contextmanager
def memlease() -> Iterator[Store]:
    import memlease as ml

    with rig.daemon(cpu_capacity=_CAPACITY) as daemon, ml.connect(daemon.address):
        yield Store(lambda value: ml.put("value", value).name, ml.get, ml.delete)


@contextlib.contextmanager
def ray() -> Iterator[Store]:
    import ray

    with ray.init(
        num_cpus=1, object_store_memory=_CAPACITY, include_dashboard=False, logging_level="ERROR"
    ):
        yield Store(ray.put, ray.get, lambda handle: None)  # It is freed with its handle.
