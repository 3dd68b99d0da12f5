import pytest
import torch

import memlease as ml


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    """No test finds the user's daemon, or leaves a setting behind."""
    monkeypatch.setenv("MEMLEASE_ADDRESS", str(tmp_path / "nowhere"))
    torch.set_num_threads(1)
    yield
    ml.dtr.disable()
    ml.dtr.eviction_threshold, ml.dtr.evictee_minimum_size = 0, "1MiB"
    ml.dtr.enable_sqrt_sampling = False
    assert not torch._C._len_torch_dispatch_stack()


@pytest.fixture
def daemon(box):
    """The default client is connected to it."""
    with ml.connect(box.daemon.address):
        yield box.daemon


@pytest.fixture(params=["dtr", "dtr and swap", "lms"])
def limit(request):
    """Makes a context that holds a step to a size, in each of the ways."""
    if request.param != "dtr":
        request.getfixturevalue("daemon")
    if request.param == "lms":
        return lambda size: ml.lms.lms_scheduler("cpu", gpu_memory_size=size)
    return ml.dtr.budget
