import contextlib

import pytest

from harness import MiB
from harness.tensors import HookedWorkers, connect_to


@pytest.fixture(scope="session")
def hooked_workers(pool):
    with contextlib.closing(HookedWorkers(pool.env)) as workers:
        yield workers


@pytest.fixture
def hooked(box, hooked_workers):
    """Connects a worker that has PyTorch's CUDA hook, and these settings of its allocator."""
    with contextlib.ExitStack() as workers:

        def connect(settings="", **options):
            worker = workers.enter_context(hooked_workers.borrowed(settings))
            worker(connect_to, box.daemon.address, {"transport": box.transport, **options})
            return worker

        yield connect


@pytest.fixture
def roomy(box):
    """For cuBLAS's and cuDNN's workspaces, and for transformers' warm-up."""
    box.serve(gpu_capacity=1024 * MiB)
