"""Parsing device names, and resolving them to physical devices."""

import enum
import functools
import os
import re
from typing import Any, NamedTuple

from memlease_common.errors import InvalidArgumentError, NotFoundError, quote
from memlease_common.registry import Registry

HOST = "cpu0"  # The host's id in messages. A GPU's id is its UUID.
UNNUMBERED = -1  # The x of gpux.


class DeviceType(enum.IntEnum):
    """The device types, which have the same numbers as in MegEngine."""

    UNSPEC = 0
    CUDA = 1
    CPU = 2
    CAMBRICON = 3
    ROCM = 8
    ATLAS = 9
    MULTITHREAD = 11


class Locator(NamedTuple):
    """A parsed device name, as `parse_locator` returns it."""

    device_type: DeviceType
    device: int = 0
    stream: int = 0


class Kind(enum.Enum):
    CPU = "cpu"
    PINNED = "cpu_pinned"
    SHARED = "cpu_shared"
    GPU = "gpu"
    ANY = "xpu"  # A GPU if there is one, and otherwise the host.


class DeviceName(NamedTuple):
    kind: Kind
    ordinal: int = 0
    uuid: str | None = None


TYPES = {"xpu": DeviceType.UNSPEC, "gpu": DeviceType.CUDA} | {
    each.name.lower(): each for each in DeviceType
}
_KINDS = {
    DeviceType.UNSPEC: Kind.ANY,
    DeviceType.CUDA: Kind.GPU,
    DeviceType.CPU: Kind.CPU,
    DeviceType.MULTITHREAD: Kind.CPU,
}
_PLAIN = {
    **dict.fromkeys(["cpu", "cpu_pinned", "cpu_shared"], Locator(DeviceType.CPU)),
    "cpu:default": Locator(DeviceType.CPU, -1024),
    "xpu": Locator(DeviceType.UNSPEC, UNNUMBERED),
}
_NUMBER = "([0-9]{1,9})"
_NUMBERED = re.compile(f"(cpu|gpu|xpu|rocm|cambricon|atlas)(?:x|{_NUMBER})(?::{_NUMBER})?")
_THREADS = re.compile(f"multithread(?:{_NUMBER}(?::{_NUMBER})?|:default:{_NUMBER})")
_CUDA = re.compile(f"cuda(?::{_NUMBER})?")
_UUID = re.compile(r"(?:gpu|mig)-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")


def locate(name: str) -> Locator:
    """Parse any device name except a UUID."""
    if name in _PLAIN:
        return _PLAIN[name]
    if match := _NUMBERED.fullmatch(name):
        return Locator(TYPES[match[1]], int(match[2] or UNNUMBERED), int(match[3] or 0))
    if match := _CUDA.fullmatch(name):
        return Locator(DeviceType.CUDA, int(match[1] or 0))
    if (match := _THREADS.fullmatch(name)) and (threads := int(match[1] or match[3])):
        return Locator(DeviceType.MULTITHREAD, -1025 if match[3] else int(match[2] or 0), threads)
    raise InvalidArgumentError(
        f"{quote(name)} is not a device name: use cpu, cpu_pinned, cpu_shared, gpu0, gpux, xpux, "
        "cuda:0 or GPU-<uuid>"
    )


def uuid_in(name: str) -> str | None:
    match = _UUID.fullmatch(name.lower())
    return match and f"GPU-{match[1]}"


@functools.lru_cache(maxsize=256)
def parse_device(name: str) -> DeviceName:
    """Parse a name in any letter case. The stream in "gpu1:2" does not change the device."""
    text = name.strip().lower()
    if uuid := uuid_in(text):
        return DeviceName(Kind.GPU, uuid=uuid)
    if text in ("cpu_pinned", "cpu_shared"):
        return DeviceName(Kind(text))
    device_type, number, _ = locate(text)
    if device_type not in _KINDS:
        raise NotFoundError(f"there is no {quote(name)}: memlease serves the host and CUDA GPUs")
    return DeviceName(_KINDS[device_type], max(number, 0))


class ByName(dict[object, Any]):
    """A cache whose keys are device names. It is emptied when names change their meaning."""

    def __init__(self) -> None:
        _caches[id(self)] = self


_caches: Registry[ByName] = Registry()


class Placement:
    """The default device and the device mapping, as set through `memlease.device`."""

    def __init__(self) -> None:
        self.default: str | None = None
        self.xpu = Kind.ANY
        self.gpus: dict[int, int] = {}  # Maps logical ordinals to physical ordinals.

    def changed(self) -> None:
        for cache in _caches.alive():
            cache.clear()

    def default_name(self) -> str:
        name = self.default or os.environ.get("MGE_DEFAULT_DEVICE", "").strip() or "xpux"
        try:
            parse_device(name)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"MGE_DEFAULT_DEVICE is wrong: {error}") from None
        return name

    def resolve(self, device: object) -> DeviceName:
        """Return the physical device. A UUID or a framework's "cuda:1" is never remapped."""
        text = (self.default_name() if device is None else str(device)).strip().lower()
        name = parse_device(text)
        if name.uuid or not text.startswith(("gpu", "xpu")):
            return name
        kind = self.xpu if name.kind is Kind.ANY else name.kind
        return DeviceName(kind, self.gpus.get(locate(text).device, name.ordinal))


placement = Placement()
