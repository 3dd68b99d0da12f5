"""Runs a test's body in a process of its own, since CUDA's state and errors last for a process."""

import enum
import functools
import importlib
import inspect
import time

from standin import StandIn

from .process import Process

CAPACITY = 1 << 30
CONTEXT_BYTES = 8 << 20
ANYTHING = object()

_observations = []
_on_real_gpu = False


def isolated(body=None, *, complaint=None):
    """Decorates a test. On the stand-in it must cause exactly this complaint, or else none."""
    if body is None:
        return functools.partial(isolated, complaint=complaint)

    @functools.wraps(body)
    def test(request, tmp_path, record_property, **parameters):
        real = request.config.getoption("--real-gpu", default=False)
        options = {"context_bytes": CONTEXT_BYTES, "peers": (0, 1)}
        gpus = None if real else StandIn(tmp_path, [CAPACITY] * 2, **options)
        with Process(gpus and gpus.env()) as process:
            observed = process.call(_run, body.__module__, body.__name__, parameters, real)
            assert process.finish() == 0
        for name, value in observed:
            record_property(name, str(value))
        if gpus:
            _check_complaints(gpus.complaints(), complaint)

    names = ["request", "tmp_path", "record_property", *inspect.signature(body).parameters]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return test


def observe(name, value, *, standin=ANYTHING):
    """Record what this driver did. The stand-in, unlike a real driver, is held to one answer."""
    if standin is not ANYTHING and not _on_real_gpu:
        assert value == standin, f"{name}: the stand-in gave {value!r}, not {standin!r}"
    _observations.append((name, value.name if isinstance(value, enum.Enum) else value))


def is_real():
    return _on_real_gpu


def seconds_until(condition, timeout=10):
    start = time.monotonic()
    while not condition():
        assert time.monotonic() - start < timeout, "the condition never came true"
        time.sleep(0.001)
    return time.monotonic() - start


def seconds_taken(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def _run(module, name, parameters, real):
    global _on_real_gpu
    _on_real_gpu = real
    getattr(importlib.import_module(module), name).__wrapped__(**parameters)
    return _observations


def _check_complaints(complaints, expected):
    if expected is None:
        assert complaints == []
    else:
        assert complaints, f"the stand-in did not complain of {expected!r}"
        assert all(expected in complaint for complaint in complaints), complaints
