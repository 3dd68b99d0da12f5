"""MegEngine's device and memory functions, under MegEngine's names.

A `device` argument is a name such as `alloc` takes, and defaults to the default device. A
`device_type` is a `DeviceType`, the name of one in any letter case, "gpu" or "xpu".
"""

import functools
import importlib.util
import math
import numbers
import os
import sys
import warnings

from memlease._internal import default, native
from memlease._internal.groups.barrier import create_mm_server, group_barrier
from memlease._internal.heap.growth import Heap
from memlease._internal.heap.plans import GrowthPlan, PreallocConfig, plans
from memlease_common import devices
from memlease_common.devices import UNNUMBERED, DeviceType, Kind, Locator, placement
from memlease_common.drivers import probe
from memlease_common.errors import Error, InUseError, InvalidArgumentError, NotFoundError, quote
from memlease_common.signals import raise_if_from_handler
from memlease_common.tasks import run_off_main_thread
from memlease_common.units import MAX_SIZE, parse_size

__all__ = [
    "DeviceType",
    "Locator",
    "coalesce_free_memory",
    "create_mm_server",
    "get_allocated_memory",
    "get_cuda_compute_capability",
    "get_cuda_gencode",
    "get_cuda_version",
    "get_default_device",
    "get_device_count",
    "get_max_allocated_memory",
    "get_max_reserved_memory",
    "get_mem_status_bytes",
    "get_reserved_memory",
    "group_barrier",
    "is_atlas_available",
    "is_cambricon_available",
    "is_compiled_with_cuda",
    "is_cuda_available",
    "is_cuda_ctx_set",
    "is_rocm_available",
    "max_size_t",
    "parse_locator",
    "reset_max_memory_stats",
    "set_default_device",
    "set_default_device_type",
    "set_device_map",
    "set_fork_cuda_warning_flag",
    "set_mem_reserve_size",
    "set_prealloc_config",
    "what_is_xpu",
]
__dir__ = __all__.copy

_KINDS = {DeviceType.CUDA: Kind.GPU, DeviceType.CPU: Kind.CPU, DeviceType.UNSPEC: Kind.ANY}


# Names and placement


def parse_locator(device_name: str) -> Locator:
    """Parse a device name into its type, number and stream. The number of "gpux" is -1."""
    if not (uuid := devices.uuid_in(str(device_name))):
        return devices.locate(str(device_name))
    for ordinal, (card, _) in enumerate(_cards()):
        if card == uuid:
            return Locator(DeviceType.CUDA, ordinal)
    raise NotFoundError(f"this process cannot see {uuid}: add it to CUDA_VISIBLE_DEVICES")


def set_device_map(
    logical_dev: int | str, physical_dev: int | str, device_type: DeviceType | str | None = None
) -> None:
    """Map a logical device number to a physical one.

    After `set_device_map("gpu0", "gpu2")`, "gpu0" means the third GPU. Mappings do not chain. Every
    host number means the same device, so mapping one has no effect.
    """
    logical, physical = _locator(logical_dev), _locator(physical_dev)
    kind = _common_kind(device_type, logical.device_type, physical.device_type)
    if physical.device < 0:
        raise InvalidArgumentError(
            f"{quote(physical_dev)} is not a physical device: give a number from 0"
        )
    if (placement.xpu if kind is Kind.ANY else kind) is not Kind.CPU:
        placement.gpus[logical.device] = physical.device
    placement.changed()


def set_default_device(
    physical_dev: int | str = "xpux", device_type: DeviceType | str | None = None
) -> None:
    """Set the device for calls that name none. It also decides what "xpu" and "gpux" mean."""
    locator = _locator(physical_dev)
    kind = _common_kind(device_type, locator.device_type)
    number = "x" if locator.device < 0 else locator.device
    plain = isinstance(physical_dev, str) and device_type is None
    placement.default = str(physical_dev) if plain else f"{kind.value}{number}"
    if kind is not Kind.ANY or locator.device < 0:
        placement.xpu = kind
    if locator.device < 0:
        placement.gpus.pop(UNNUMBERED, None)
    elif kind is not Kind.CPU:
        placement.gpus[UNNUMBERED] = locator.device
    placement.changed()


def get_default_device() -> str:
    """Return the default device's name: the one set, or else MGE_DEFAULT_DEVICE, or "xpux"."""
    return placement.default_name()


def set_default_device_type(device_type: DeviceType | str) -> None:
    """Choose whether "xpu" means the host or CUDA. Passing "xpu" picks CUDA if there is a GPU."""
    placement.xpu = _common_kind(device_type)
    placement.changed()


def what_is_xpu() -> str:
    """Return the type of device that "xpu" means, which is "cuda" or "cpu"."""
    if placement.xpu is not Kind.ANY:
        return "cuda" if placement.xpu is Kind.GPU else "cpu"
    usable = [uuid for uuid, _ in _cards()[:1]]
    if connector := default.connected():
        usable = [uuid for uuid in usable if uuid in connector.current_session().devices]
    return "cuda" if usable else "cpu"


def _type(device_type: DeviceType | str) -> DeviceType:
    if isinstance(device_type, DeviceType):
        return device_type
    if (name := str(device_type).strip().lower()) not in devices.TYPES:
        raise InvalidArgumentError(
            f"{quote(device_type)} is not a device type: use one of {', '.join(devices.TYPES)}"
        )
    return devices.TYPES[name]


def _locator(device: int | str) -> Locator:
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        device = f"xpu{'x' if device == UNNUMBERED else device}"
    return parse_locator(str(device))


def _common_kind(*device_types: DeviceType | str | None) -> Kind:
    """Return the one kind of device that all the types agree on. None and "xpu" fit any kind."""
    given = {_type(each) for each in device_types if each is not None} - {DeviceType.UNSPEC}
    types = {DeviceType.CPU if each is DeviceType.MULTITHREAD else each for each in given}
    names = " and ".join(sorted(each.name for each in types))
    if len(types) > 1:
        raise InvalidArgumentError(f"this names both {names}: keep to one type of device")
    if not types <= _KINDS.keys():
        raise NotFoundError(f"there is no {names} device: memlease serves the host and CUDA GPUs")
    return _KINDS[types.pop() if types else DeviceType.UNSPEC]


# Hardware queries. None of these initialises CUDA in the calling process.


def get_device_count(device_type: DeviceType | str = "xpu", warn: bool = True) -> int:
    """Return the number of devices of a type.

    For the host, that is the number of cores that this process may use. If the CUDA driver fails,
    there are 0 GPUs, and `warn` decides whether a warning says why.
    """
    chosen = _type(device_type)
    if chosen is DeviceType.UNSPEC:
        chosen = _type(what_is_xpu())
    if chosen in (DeviceType.CPU, DeviceType.MULTITHREAD):
        return len(os.sched_getaffinity(0))
    return len(_cards(warn)) if chosen is DeviceType.CUDA else 0


def is_cuda_available() -> bool:
    """Return whether this process can see a CUDA GPU."""
    return get_device_count(DeviceType.CUDA, warn=False) > 0


def is_rocm_available() -> bool:
    """Return False, because memlease does not support ROCm."""
    return False


def is_cambricon_available() -> bool:
    """Return False, because memlease does not support Cambricon devices."""
    return False


def is_atlas_available() -> bool:
    """Return False, because memlease does not support Atlas devices."""
    return False


def is_compiled_with_cuda() -> bool:
    """Return whether both the CUDA driver and the cuda-bindings package are installed."""
    find = importlib.util.find_spec
    return bool(probe.driver_version() and find("cuda") and find("cuda.bindings"))


def get_cuda_version() -> int:
    """Return the CUDA driver's version, such as 13000 for 13.0, or 0 if there is no driver.

    memlease does not use the CUDA runtime, so it has no runtime version to report.
    """
    return probe.driver_version()


def get_cuda_compute_capability(device: int, device_type: DeviceType | str = "cuda") -> int:
    """Return a GPU's compute capability, such as 86 for 8.6, or 0 if there is no such GPU.

    `device` is a physical number, so `set_device_map` does not affect it.
    """
    cards = _cards() if _type(device_type) in (DeviceType.CUDA, DeviceType.UNSPEC) else []
    return cards[device][1] if 0 <= device < len(cards) else 0


def get_cuda_gencode(only_cap: bool = False) -> list[str] | str:
    """Return nvcc's flags for the visible GPUs or, with `only_cap`, a list of capabilities."""
    capabilities = sorted({str(capability) for _, capability in _cards()})
    flags = (f"-gencode arch=compute_{each},code=sm_{each}" for each in capabilities)
    return capabilities if only_cap else " ".join(flags)


def is_cuda_ctx_set() -> bool:
    """Return whether this thread has a current CUDA context."""
    return probe.has_context()


def max_size_t() -> int:
    """Return the largest value of a `size_t`."""
    return 2 * sys.maxsize + 1


def _cards(warn: bool = False) -> probe.Cards:
    try:
        return probe.cards()
    except OSError as error:
        raise_if_from_handler()
        if warn:
            warnings.warn(f"cannot count the GPUs: {error}", RuntimeWarning, stacklevel=3)
        return []


# Memory. Each figure is the total over this process's heaps on the device.


def get_mem_status_bytes(device: str | None = None) -> tuple[int, int]:
    """Return the device's capacity and free bytes. This process's idle memory counts as free."""
    (live, *_), (backed, *_) = _usage(device)
    capacity, free = _heap(device).capacity_and_free()
    return capacity, min(free + backed - live, capacity)


def get_allocated_memory(device: str | None = None) -> int:
    """Return the total requested size of this process's live blocks on the device."""
    return _usage(device)[0][0]


def get_max_allocated_memory(device: str | None = None) -> int:
    """Return the peak of `get_allocated_memory`."""
    return _usage(device)[0][1]


def get_reserved_memory(device: str | None = None) -> int:
    """Return the bytes that this process holds on the device, whether they are live or idle."""
    return _usage(device)[1][0]


def get_max_reserved_memory(device: str | None = None) -> int:
    """Return the peak of `get_reserved_memory`."""
    return _usage(device)[1][1]


def reset_max_memory_stats(device: str | None = None) -> None:
    """Reset the peaks of allocated and reserved memory to their current values."""
    _usage(device, reset_peaks=True)


def set_prealloc_config(
    alignment: int = 1,
    min_req: int | str = 32 << 20,
    max_overhead: int | str = 0,
    growth_factor: float = 2.0,
    device_type: DeviceType | str = "xpu",
) -> None:
    """Set the size of the segments by which heaps grow.

    A new segment's size is the largest of the request, `min_req`, and `growth_factor` times what
    the heap holds. It is limited to the request plus `max_overhead`, and then rounded up to
    `alignment`.
    """
    sizes = [min(parse_size(each), MAX_SIZE) for each in (alignment, min_req, max_overhead)]
    rules = {
        "alignment must be a power of two": sizes[0].bit_count() == 1,
        "min_req must be above 0": sizes[1] > 0,
        "growth_factor must be a finite number from 1 up": (
            isinstance(growth_factor, numbers.Real) and 1 <= growth_factor < math.inf
        ),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise InvalidArgumentError(broken[0])
    _plan(device_type).prealloc = PreallocConfig(sizes[0], sizes[1], sizes[2], float(growth_factor))


def set_mem_reserve_size(size: float) -> None:
    """Make each heap on an "xpu" device reserve memory in advance.

    A `size` above 1 is in MiB, and one between 0 and 1 is a fraction of the device's capacity. With
    0, a heap grows only by what each request needs. With -1, it also releases all idle memory.
    """
    is_number = isinstance(size, numbers.Real) and not isinstance(size, bool)
    if not is_number or not (size == -1 or 0 <= size < 2**43) or size == 1:
        raise InvalidArgumentError(
            f"cannot reserve {quote(size)}: give MiB above 1, a share below 1, 0 for no "
            "reservation, or -1 for no pool"
        )
    plan = _plan("xpu")
    earlier = plan.reserve, plan.pooled
    plan.reserve, plan.pooled = max(size * 2**20 if size > 1 else size, 0), size != -1
    if size == 0:
        plan.prealloc = PreallocConfig()
    try:
        for heap in _default_heaps():
            run_off_main_thread(heap.apply_plan)
    except Error:  # Restore the plan, or every later heap would fail in the same way.
        plan.reserve, plan.pooled = earlier
        raise


def coalesce_free_memory() -> None:
    """Release every segment that holds no live block to the daemon. Live blocks never move."""
    for heap in _default_heaps():
        whole = bool(heap.plan.prealloc or heap.plan.reserve)
        run_off_main_thread(functools.partial(heap.release_idle, whole=whole))


def _plan(device_type: DeviceType | str) -> GrowthPlan:
    kind = _common_kind(device_type)
    return plans[_common_kind(what_is_xpu()) if kind is Kind.ANY else kind]


def _default_heaps() -> list[Heap]:
    connector = default.connected()
    return list(connector.session().heaps.values()) if connector else []


def _heap(device: str | None) -> Heap:
    heap = default.connector().heap(device)
    if heap.plan.reserve:  # A query counts as a first use, so it triggers the reservation.
        run_off_main_thread(heap.apply_plan)
    return heap


def _usage(device: str | None, reset_peaks: bool = False) -> tuple[tuple[int, ...], ...]:
    """Return the figures for live bytes and for reserved bytes, each as (current, peak, ...)."""
    heap = _heap(device)
    if cache := heap.session.framework_cache:
        cache.refresh()
    return native.read_usage(heap.backing.slot, reset_peaks)


# Fork

_fork_flag = 0


def set_fork_cuda_warning_flag(flag: int) -> None:
    """Set how to treat a fork after CUDA is initialised: 0 allows it, 1 warns, and 2 raises."""
    global _fork_flag
    if flag not in (0, 1, 2):
        raise InvalidArgumentError(f"flag must be 0, 1 or 2, not {quote(flag)}")
    if flag:
        _watch_forks()
    _fork_flag = flag


@functools.cache
def _watch_forks() -> None:
    """Install an audit hook, which unlike a fork handler can stop the fork."""

    def audit(event: str, _: object) -> None:
        if event in ("os.fork", "os.forkpty") and _fork_flag and probe.is_initialised():
            message = "a child forked now cannot use CUDA: start it with the 'spawn' method"
            if _fork_flag == 2:
                raise InUseError(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    sys.addaudithook(audit)


if "MGB_THROW_ON_FORK" in os.environ:
    set_fork_cuda_warning_flag(2)
