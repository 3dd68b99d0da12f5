import contextlib

import pytest

from conformance.process import Process

from . import StandIn


@pytest.fixture
def gpus(tmp_path):
    return StandIn(tmp_path / "gpus", capacities=[64 << 20, 32 << 20])


@pytest.fixture
def spawn(gpus):
    """Starts processes on `gpus`, or on another machine, which end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda machine=gpus, **env: stack.enter_context(Process(machine.env() | env))
