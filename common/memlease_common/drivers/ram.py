"""How much RAM this process may have, under the limits of its cgroups."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from memlease_common.drivers.pages import PAGE

_MEMBERSHIP, _ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The limit, the usage and the field for cache that can be dropped, in versions 1 and 2.
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
_V2 = "memory.max", "memory.current", "inactive_file"


def host_memory(membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> int:
    """Return the machine's RAM, or the lowest limit of this process's cgroup and its parents."""
    limits = [os.sysconf("SC_PHYS_PAGES") * PAGE]
    for directory, (limit, _, _) in _cgroups(membership, root):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((directory / limit).read_text()))
    return min(limits)


def available_memory(membership: Path = _MEMBERSHIP, root: Path = _ROOT) -> int:
    """Return how much more RAM this process can take now."""
    free = [_field(Path("/proc/meminfo"), "MemAvailable:") << 10]
    for directory, (limit, usage, cache) in _cgroups(membership, root):
        with contextlib.suppress(OSError, ValueError):
            used = int((directory / usage).read_text()) - _field(directory / "memory.stat", cache)
            free.append(int((directory / limit).read_text()) - used)
    return max(min(free), 0)


def _cgroups(membership: Path, root: Path) -> Iterator[tuple[Path, tuple[str, str, str]]]:
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                for group in (Path(path), *Path(path).parents):
                    yield root / controllers / group.relative_to("/"), _V1 if controllers else _V2


def _field(file: Path, name: str) -> int:
    found = re.search(rf"^{name} +(\d+)", file.read_text(), re.MULTILINE)
    return int(found[1]) if found else 0
