"""Device names."""

import enum
import functools
import re
from typing import NamedTuple

from memlease._errors import InvalidArgumentError, quote

HOST = "cpu0"  # The host's name on the wire. A GPU goes by its UUID.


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


_NUMBERED = re.compile(r"(cpu|gpu|xpu)(?:x|(\d{1,9}))(?::\d{1,9})?", re.ASCII)
_CUDA = re.compile(r"cuda(?::(\d{1,9}))?", re.ASCII)
_UUID = re.compile(r"(?:gpu|mig)-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")


@functools.lru_cache(maxsize=256)
def parse_device(name: str) -> DeviceName:
    """Reads a name. The stream number in "gpu1:2" is accepted, and does not change the device."""
    text = name.strip().lower()
    if text in ("cpu", "cpu_pinned", "cpu_shared", "xpu"):
        return DeviceName(Kind(text))
    if match := _NUMBERED.fullmatch(text):
        return DeviceName(Kind(match[1]), int(match[2] or 0))
    if match := _CUDA.fullmatch(text):
        return DeviceName(Kind.GPU, int(match[1] or 0))
    if match := _UUID.fullmatch(text):
        return DeviceName(Kind.GPU, uuid=f"GPU-{match[1]}")
    raise InvalidArgumentError(
        f"{quote(name)} is not a device name: use cpu, cpu_pinned, cpu_shared, gpu0, gpux, xpux, "
        "cuda:0 or GPU-<uuid>"
    )
