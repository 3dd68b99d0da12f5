"""Finds this machine's devices and tiers, and creates a pool and a backend for each."""

import logging
import resource
from pathlib import Path
from typing import Any

from memlease_common.devices import HOST
from memlease_common.drivers import cuda
from memlease_common.drivers.pages import PAGE
from memlease_common.drivers.ram import host_memory
from memlease_common.errors import Error
from memlease_common.policy import Policy, Strategy
from memlease_common.runtime import require_own_directory
from memlease_common.units import format_size
from memlease_server.backends.base import Backend
from memlease_server.backends.cuda import CudaBackend
from memlease_server.backends.disk import DiskBackend, is_in_memory
from memlease_server.backends.host import HostBackend, PinnedBackend
from memlease_server.config import Settings
from memlease_server.core.model import Pool, PoolKind

log = logging.getLogger("memlease")

# The GPU memory that the default capacity leaves free. Each process's CUDA context takes about 500
# MiB outside the daemon's accounting, and this is enough for the daemon and eight workers.
_HEADROOM = 9 * (500 << 20)


def find_pools(settings: Settings, files: DiskBackend) -> dict[Pool, Backend[Any]]:
    """Return each pool with its backend: the devices, then the tiers in order of preference."""
    ram, policies = host_memory(), settings.policies
    capacity = _capacity(settings.cpu_capacity, ram, default=0.5)
    if capacity > ram:
        log.warning("the host's capacity exceeds its %s of memory", format_size(ram))
    pools: dict[Pool, Backend[Any]] = {
        Pool(PoolKind.HOST, HOST, capacity, PAGE, policies["cpu"]): HostBackend()
    }

    gpus = _find_gpus(settings)
    pools |= gpus
    if gpus:
        capacity = _capacity(settings.pinned_capacity, ram, default=0.25)
        pinned = Pool(PoolKind.PINNED, PoolKind.PINNED.value, capacity, PAGE, policies["pinned"])
        pools[pinned] = PinnedBackend(next(iter(gpus.values())).gpu)

    capacity = _capacity(settings.swap_capacity, files.available_bytes(), default=0.5)
    uncached = Policy(Strategy.UNPOOLED)
    pools[Pool(PoolKind.DISK, PoolKind.DISK.value, capacity, PAGE, uncached)] = files
    return pools


def raise_descriptor_limit() -> int:
    """Raise this process's limit on open descriptors as far as allowed, and return the limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = min(hard, 1 << 20)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return limit


def _capacity(wanted: int | float | None, whole: int, default: float) -> int:
    """Convert a capacity setting to bytes. A float, like `default`, is a fraction of `whole`."""
    if isinstance(wanted, int):
        return wanted
    return int(whole * (default if wanted is None else wanted)) // PAGE * PAGE


def _find_gpus(settings: Settings) -> dict[Pool, CudaBackend]:
    if settings.gpu_capacity == 0:
        return {}
    if not cuda.gpus():
        expected = settings.gpu_capacity is not None or cuda.has_driver()
        level = logging.WARNING if expected else logging.INFO
        log.log(level, "serving the host only: %s", cuda.why_no_gpus())
    pools = {}
    for gpu in cuda.gpus():
        try:
            if not gpu.can_share:
                raise Error("its driver cannot share virtual memory by descriptor")
            if gpu.is_restricted:
                raise Error(
                    "its compute mode is EXCLUSIVE_PROCESS or PROHIBITED, and the daemon and its "
                    "workers each need a context: run `nvidia-smi -c DEFAULT`, or use MPS"
                )
            # This call also creates the daemon's CUDA context, which would fail on a full GPU
            # later.
            _, total = gpu.memory()
        except Error as error:
            log.warning("leaving out %s (%s): %s", gpu.name, gpu.uuid, error)
            continue
        capacity = _gpu_capacity(settings.gpu_capacity, total) // gpu.granule * gpu.granule
        policy = settings.policies["gpu"]
        pool = Pool(PoolKind.GPU, gpu.name, capacity, gpu.granule, policy, gpu.uuid)
        pools[pool] = CudaBackend(gpu, shared=settings.group is not None)
    return pools


def _gpu_capacity(wanted: int | float | None, total: int) -> int:
    if wanted is None:
        return total - min(_HEADROOM, total // 4)
    return int(total * wanted) if isinstance(wanted, float) else min(wanted, total)


def make_swap_dir(settings: Settings) -> Path:
    """Create the swap directory if necessary, and return it. Warn if it is not on a disk."""
    directory = settings.swap_path
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise Error(
            f"cannot make the swap directory {str(directory)!r}: {error.strerror}. "
            "Choose another with --swap-dir"
        ) from None
    if settings.swap_dir is None:
        require_own_directory(directory)
    if is_in_memory(directory):
        log.warning(
            "the swap directory %r is on tmpfs, so swapping frees no host memory: "
            "choose one on a disk with --swap-dir",
            str(directory),
        )
    return directory
