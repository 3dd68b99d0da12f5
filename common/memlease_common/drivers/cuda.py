"""The wrapper for the CUDA driver, which the daemon and the workers both use.

Pointers and handles are plain ints outside this module. Importing it does not load CUDA.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

from memlease_common.devices import HOST
from memlease_common.drivers.probe import uuid_of
from memlease_common.errors import Error, NotFoundError, OutOfMemoryError
from memlease_common.signals import raise_if_from_handler

# These numbers are the same in the CUDA array interface, in DLPack and in the driver.
LEGACY_STREAM = 1
PER_THREAD_STREAM = 2

_OUT_OF_MEMORY = 2
_IPC_HANDLE_BYTES = 64
_HOST_REGISTER_PORTABLE = 1
_IPC_LAZY_ENABLE_PEER_ACCESS = 1
_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2

INSTALL_ADVICE = "install memlease with its `cuda13` extra, or `cuda12` if nvidia-smi shows CUDA 12"


class CudaError(Error):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _call(function: str, *arguments: object) -> Any:
    """Call the driver, and return its results without the status."""
    status, *results = getattr(_driver(), function)(*arguments)
    if status == _OUT_OF_MEMORY:
        raise OutOfMemoryError(f"{function} found no free memory")
    if status:
        raise CudaError(f"{function} failed with {status.name}", int(status))
    return results[0] if len(results) == 1 else results


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise_if_from_handler()
        return False
    return True


@functools.cache
def _discover() -> tuple[tuple["Gpu", ...], str, int]:
    """Return the visible GPUs, the reason to give if there are none, and this process's pid."""
    if not has_driver():
        return (), "no NVIDIA driver is installed", os.getpid()
    try:
        _call("cuInit", 0)
        found = tuple(Gpu(ordinal) for ordinal in range(_call("cuDeviceGetCount")))
    except ImportError:
        why = f"there is an NVIDIA driver but cuda-bindings is missing: {INSTALL_ADVICE}"
        return (), why, os.getpid()
    except (Error, RuntimeError, OSError) as error:
        raise_if_from_handler()
        why = f"{error} (check nvidia-smi and CUDA_VISIBLE_DEVICES; a forked child has no CUDA)"
        return (), why, os.getpid()
    return found, "the driver lists no GPU", os.getpid()


def gpus() -> tuple["Gpu", ...]:
    """Return the GPUs that this process can use, by ordinal. The first call initialises CUDA."""
    found, _, pid = _discover()
    return found if pid == os.getpid() else ()


def why_no_gpus() -> str:
    found, why, pid = _discover()
    if found and pid != os.getpid():
        return "CUDA cannot be used in a forked child: start workers with the 'spawn' method"
    return why


def current_gpu() -> "Gpu | None":
    """Return the GPU whose context is current on this thread, or else the first GPU."""
    visible = gpus()
    if not visible:
        return None
    status, device = _driver().cuCtxGetDevice()
    return visible[0 if status else int(device)]


def find_gpu(which: int | str) -> "Gpu":
    """Return the GPU that has this ordinal in this process, or this UUID."""
    visible = gpus()
    for gpu in visible:
        if which in (gpu.ordinal, gpu.uuid):
            return gpu
    name = f"gpu{which}" if isinstance(which, int) else which
    if not visible:
        raise NotFoundError(f"this process cannot use {name}: {why_no_gpus()}")
    seen = ", ".join(f"{gpu.name} ({gpu.uuid})" for gpu in visible)
    raise NotFoundError(
        f"this process cannot see {name}, only {seen}: "
        "add it to CUDA_VISIBLE_DEVICES, or give the container that GPU"
    )


def device_id(gpu: "Gpu | None") -> str:
    """Return the id by which messages name a GPU, or the host."""
    return gpu.uuid if gpu else HOST


class Gpu:
    """One device. Each method works from any thread, in the device's primary context."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self.name = f"gpu{ordinal}"
        self._device = _call("cuDeviceGet", ordinal)
        self.uuid = uuid_of(int(self._device))

    def _has(self, attribute: str) -> bool:
        key = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{attribute}")
        return bool(_call("cuDeviceGetAttribute", key, self._device))

    @property
    def can_share(self) -> bool:
        return self._has("VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED") and self._has(
            "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED"
        )

    @property
    def is_restricted(self) -> bool:
        """Whether the GPU's compute mode keeps out a second process. Under MPS it never does."""
        return self._has("COMPUTE_MODE") and not self._has("MPS_ENABLED")

    @functools.cached_property
    def peers(self) -> tuple["Gpu", ...]:
        """The other GPUs whose kernels can address this one's memory."""
        others = (gpu for gpu in gpus() if gpu is not self)
        return tuple(
            gpu for gpu in others if _call("cuDeviceCanAccessPeer", gpu._device, self._device)
        )

    def has_context(self) -> bool:
        """Return whether this process has a context on the GPU, without creating one."""
        _, active = _call("cuDevicePrimaryCtxGetState", self._device)
        return bool(active)

    def users(self) -> list["Gpu"]:
        """Return the GPUs that may have queued work on this GPU's memory."""
        return [self, *(peer for peer in self.peers if peer.has_context())]

    @functools.cached_property
    def granule(self) -> int:
        least = _driver().CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        return int(_call("cuMemGetAllocationGranularity", self._properties, least))

    @functools.cached_property
    def _context(self) -> Any:
        return _call("cuDevicePrimaryCtxRetain", self._device)

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        # Relaxed, so that our calls do not break a graph that some thread is capturing.
        relaxed = _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        _call("cuCtxPushCurrent", self._context)
        before = _call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            yield
        finally:
            _driver().cuThreadExchangeStreamCaptureMode(before)
            _driver().cuCtxPopCurrent()

    def _run(self, function: str, *arguments: object) -> Any:
        with self._current():
            return _call(function, *arguments)

    def memory(self) -> tuple[int, int]:
        """Return the free and total bytes."""
        free, total = self._run("cuMemGetInfo")
        return free, total

    # Virtual memory

    @functools.cached_property
    def _properties(self) -> Any:
        driver = _driver()
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        properties.requestedHandleTypes = _fd_handle()
        # Without this, InfiniBand cannot register the memory.
        if self._has("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED"):
            properties.allocFlags.gpuDirectRDMACapable = 1
        return properties

    def create(self, size: int) -> int:
        return int(self._run("cuMemCreate", size, self._properties, 0))

    def release(self, handle: int) -> None:
        self._run("cuMemRelease", handle)

    def export(self, handle: int) -> int:
        fd = int(self._run("cuMemExportToShareableHandle", handle, _fd_handle(), 0))
        os.set_inheritable(fd, False)
        return fd

    def import_fd(self, fd: int) -> int:
        return int(self._run("cuMemImportFromShareableHandle", fd, _fd_handle()))

    def reserve(self, size: int) -> int:
        return int(self._run("cuMemAddressReserve", size, self.granule, 0, 0))

    def unreserve(self, address: int, size: int) -> None:
        self._run("cuMemAddressFree", address, size)

    def map(self, address: int, size: int, handle: int, *, writable: bool) -> None:
        with self._current():
            _call("cuMemMap", address, size, 0, handle, 0)
            try:
                _call("cuMemSetAccess", address, size, [self._access(writable)], 1)
            except BaseException:
                _driver().cuMemUnmap(address, size)
                raise

    def _access(self, writable: bool) -> Any:
        driver = _driver()
        flags = driver.CUmemAccess_flags
        access = driver.CUmemAccessDesc()
        access.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = self.ordinal
        access.flags = (
            flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            if writable
            else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        )
        return access

    def map_fd(self, address: int, size: int, fd: int, *, writable: bool) -> None:
        """Map a segment for this GPU and its peers, whose kernels a framework may run on it."""
        handle = self.import_fd(fd)
        try:
            self.map(address, size, handle, writable=writable)
        finally:
            self.release(handle)  # The mapping holds the memory.
        for peer in self.peers:
            with contextlib.suppress(Error):  # Some machines allow a GPU only eight peers.
                self._run("cuMemSetAccess", address, size, [peer._access(writable)], 1)

    def unmap(self, address: int, size: int) -> None:
        """Unmap one whole segment. The driver does not wait for work that uses it."""
        self._run("cuMemUnmap", address, size)

    # Legacy IPC

    def allocate_legacy(self, size: int) -> tuple[int, bytes]:
        """Allocate memory, and return its address and its legacy IPC handle."""
        address = int(self._run("cuMemAlloc", size))
        try:
            handle = self._run("cuIpcGetMemHandle", address)
        except BaseException:
            self.free_legacy(address)
            raise
        return address, ctypes.string_at(handle.getPtr(), _IPC_HANDLE_BYTES)

    def free_legacy(self, address: int) -> None:
        self._run("cuMemFree", address)

    def open_legacy(self, raw: bytes) -> int:
        handle = _driver().CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), raw, _IPC_HANDLE_BYTES)
        return int(self._run("cuIpcOpenMemHandle", handle, _IPC_LAZY_ENABLE_PEER_ACCESS))

    def close_legacy(self, address: int) -> None:
        self._run("cuIpcCloseMemHandle", address)

    # Host memory

    def pin(self, address: int, size: int) -> None:
        self._run("cuMemHostRegister", address, size, _HOST_REGISTER_PORTABLE)

    def unpin(self, address: int) -> None:
        self._run("cuMemHostUnregister", address)

    # Work. Copies and fills are queued: wait for their stream before relying on them.

    def copy(self, target: int, source: int, size: int, stream: int) -> None:
        """Copy between any two addresses. The driver knows which are a GPU's."""
        self._run("cuMemcpyAsync", target, source, size, stream)

    def clear(self, address: int, size: int, stream: int) -> None:
        self._run("cuMemsetD8Async", address, 0, size, stream)

    @contextlib.contextmanager
    def own_stream(self) -> Iterator[int]:
        """Yield a new non-blocking stream, and wait for its work when the block ends."""
        stream = int(self._run("cuStreamCreate", _STREAM_NON_BLOCKING))
        try:
            yield stream
        finally:
            try:
                self.wait(stream)
            finally:
                self._run("cuStreamDestroy", stream)

    def wait(self, stream: int) -> None:
        self._run("cuStreamSynchronize", stream)

    def wait_for_all(self) -> None:
        self._run("cuCtxSynchronize")

    def order(self, first: int, then: int) -> None:
        """Make later work on `then` wait for what `first` has now."""
        with self._current():
            event = _call("cuEventCreate", _EVENT_DISABLE_TIMING)
            try:
                _call("cuEventRecord", event, first)
                _call("cuStreamWaitEvent", then, event, 0)
            finally:
                _call("cuEventDestroy", event)

    def is_capturing(self, stream: int) -> bool:
        # The legacy stream answers with an error while a stream that it orders with captures.
        with self._current():
            status, capture = _driver().cuStreamIsCapturing(stream)
        return status.name == "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT" or bool(capture)


def _fd_handle() -> Any:
    return _driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
