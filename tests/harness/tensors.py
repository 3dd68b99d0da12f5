"""Tensors for a worker to use with no kernel, and workers that have PyTorch's CUDA hook."""

import contextlib

import memlease as ml
from harness.inside import pattern, start_afresh
from harness.worker import Worker

EXPANDABLE = "expandable_segments:True,max_split_size_mb:512"
ASYNC = "backend:cudaMallocAsync"


def empty(size, device="cuda"):
    import torch

    return torch.empty(size, dtype=torch.uint8, device=device)


def filled(size, seed=0, device="cuda"):
    import torch

    return empty(size, device).copy_(torch.from_numpy(pattern(size, seed).copy()))


def has_pattern(tensor, seed=0):
    return tensor.cpu().numpy().tobytes() == pattern(len(tensor), seed).tobytes()


def empty_cache():
    import torch

    torch.cuda.empty_cache()


def network():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32 * 28 * 28, 10)).cuda(), torch.randn(16, 3, 32, 32)


class HookedWorkers:
    """The hook cannot be undone, so these cannot go back among the others."""

    def __init__(self, env):
        self._env = env | {"HF_HUB_OFFLINE": "1"}
        self._idle = {}

    @contextlib.contextmanager
    def borrowed(self, settings):
        idle = self._idle.setdefault(settings, [])
        worker = idle.pop() if idle else self._start(settings)
        try:
            yield worker
            if worker.process.poll() is None and not worker.busy:
                worker(_start_afresh)
                idle.append(worker)
        finally:
            if worker not in idle:
                worker.kill()

    def close(self):
        for idle in self._idle.values():
            for worker in idle:
                worker.kill()

    def _start(self, settings):
        worker = Worker(self._env | ({"PYTORCH_CUDA_ALLOC_CONF": settings} if settings else {}))
        worker(_install)
        return worker


def connect_to(address, options):
    ml.connect(address, **options)


def _install():
    ml.torch.install()


def _start_afresh():
    import torch

    start_afresh()
    if torch.cuda.is_initialized():
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
