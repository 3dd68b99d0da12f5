"""Querying the GPUs without initialising CUDA in this process, so that it can still fork.

This file also runs as a script, with the standard library alone.
"""

import ctypes
import functools
import json
import os
import sys
import uuid

_LIBRARY = "libcuda.so.1"
_NOT_INITIALISED = 3
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_STARTUP_SECONDS = 120  # Starting a driver with no persistence daemon takes seconds for each GPU.

Cards = list[tuple[str, int]]  # The UUID and compute capability of each GPU, by ordinal.


def driver_version() -> int:
    """Return the driver's CUDA version, or 0 if there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL(_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    except TimeoutError:  # A signal handler raised this.
        raise
    except OSError:
        return 0
    return version.value


def is_initialised() -> bool:
    return _current_context()[0] != _NOT_INITIALISED


def has_context() -> bool:
    return _current_context()[1]


def _current_context() -> tuple[int, bool]:
    context = ctypes.c_void_p()
    try:
        driver = ctypes.CDLL(_LIBRARY, mode=os.RTLD_NOLOAD)
    except TimeoutError:  # A signal handler raised this.
        raise
    except OSError:
        return _NOT_INITIALISED, False
    return driver.cuCtxGetCurrent(ctypes.byref(context)), bool(context)


def cards() -> Cards:
    """List the visible GPUs. Raise `OSError` if the driver fails."""
    if not driver_version():
        return []
    if is_initialised():
        return _ask_driver()
    return _ask_child(*map(os.environ.get, ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"]))


def uuid_of(device: int) -> str:
    """Return a GPU's UUID. CUDA 12's bindings would name the whole card for a MIG instance."""
    identity = ctypes.create_string_buffer(16)
    if status := ctypes.CDLL(_LIBRARY).cuDeviceGetUuid_v2(identity, device):
        raise OSError(f"cuDeviceGetUuid failed with status {status}: check nvidia-smi")
    return f"GPU-{uuid.UUID(bytes=identity.raw)}"


@functools.cache
def _ask_child(*_settings: str | None) -> Cards:
    import subprocess

    command = [sys.executable, "-I", "-S", __file__]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=_STARTUP_SECONDS)
    except subprocess.TimeoutExpired:
        raise OSError(f"the CUDA driver did not start in {_STARTUP_SECONDS} seconds") from None
    if child.returncode:
        raise OSError(child.stderr.strip().rpartition("OSError: ")[2])
    return [tuple(card) for card in json.loads(child.stdout)]


def _ask_driver() -> Cards:
    driver = ctypes.CDLL(_LIBRARY)

    def number(function: str, *arguments: int) -> int:
        result = ctypes.c_int()
        if status := driver[function](ctypes.byref(result), *arguments):
            raise OSError(f"{function} failed with status {status}: check nvidia-smi")
        return result.value

    if (status := driver.cuInit(0)) == 100:  # CUDA_ERROR_NO_DEVICE
        return []
    if status:
        raise OSError(f"cuInit failed with status {status}: check nvidia-smi")
    found = []
    for ordinal in range(number("cuDeviceGetCount")):
        device = number("cuDeviceGet", ordinal)
        major = number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        found.append((uuid_of(device), 10 * major + minor))
    return found


if __name__ == "__main__":
    print(json.dumps(_ask_driver()))
