import pytest
import torch

import memlease as ml


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    """Hide the user's daemon from each test, and restore DTR's settings afterwards."""
    monkeypatch.setenv("MEMLEASE_ADDRESS", str(tmp_path / "nowhere"))
    torch.set_num_threads(1)
    yield
    ml.dtr.disable()
    ml.dtr.eviction_threshold, ml.dtr.evictee_minimum_size = 0, "1MiB"
    ml.dtr.enable_sqrt_sampling = False
    assert not torch._C._len_torch_dispatch_stack()


@pytest.fixture
def daemon(box):
    """Yield a daemon to which the default client is connected."""
    with ml.connect(box.daemon.address):
        yield box.daemon


@pytest.fixture(params=["dtr", "dtr and swap", "lms"])
def limit(request):
    """Return a function that makes a budget of a given size, once for each policy."""
    if request.param != "dtr":
        request.getfixturevalue("daemon")
    if request.param == "lms":
        return lambda size: ml.lms.lms_scheduler("cpu", gpu_memory_size=size)
    return ml.dtr.budget
