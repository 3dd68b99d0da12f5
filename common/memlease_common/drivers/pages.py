"""Mapping host memory. The `mmap` module cannot choose an address, and it keeps a descriptor."""

import ctypes
import errno
import mmap
import os
import re

from memlease_common.errors import OutOfMemoryError
from memlease_common.units import format_size, round_up

PAGE = mmap.PAGESIZE
HUGE_PAGE = PAGE * (PAGE // 8)  # What one page of the page table covers.
# From this size up, huge pages make a segment several times quicker to fill and to free.
MIN_SIZE_FOR_HUGE_PAGES = 16 * HUGE_PAGE

_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_MREMAP_TO_FIXED = 3
_MADV_COLLAPSE = 25
_PROT_NONE = 0
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mremap.restype = ctypes.c_ssize_t
_libc.mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def _mmap(address: int | None, size: int, protection: int, flags: int, fd: int = -1) -> int:
    if address is not None:
        return _checked(_libc.mmap(address, size, protection, flags | _MAP_FIXED, fd, 0), size)
    if size < MIN_SIZE_FOR_HUGE_PAGES:
        return _checked(_libc.mmap(None, size, protection, flags, fd, 0), size)
    # At any other address, the kernel would map a huge page as 512 small ones.
    room = _checked(_libc.mmap(None, size + HUGE_PAGE, _PROT_NONE, _ANONYMOUS, -1, 0), size)
    address = round_up(room, HUGE_PAGE)
    unmap(room, address - room)
    unmap(address + round_up(size, PAGE), room + HUGE_PAGE - address)
    try:
        return _mmap(address, size, protection, flags, fd)
    except BaseException:
        unmap(address, size)
        raise


def _checked(result: int, size: int) -> int:
    if result != -1:
        return result
    code = ctypes.get_errno()
    if code == errno.ENOMEM:
        raise OutOfMemoryError(
            f"the kernel refused to map {format_size(size)}: check `ulimit -v`, "
            "vm.max_map_count and vm.overcommit_memory",
            requested_bytes=size,
        )
    raise OSError(code, os.strerror(code))


def reserve(size: int, address: int | None = None) -> int:
    """Reserve addresses that fault when touched. Whatever was mapped at `address` is dropped."""
    return _mmap(address, size, _PROT_NONE, _ANONYMOUS)


def map_private(address: int, size: int) -> None:
    _mmap(address, size, _READ_WRITE, _ANONYMOUS)
    _libc.madvise(address, size, mmap.MADV_HUGEPAGE)  # Only advice, so it may be refused.


def can_pin_private_pages() -> bool:
    """Return whether pinned private pages survive a fork, as they do from Linux 5.9 on."""
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (5, 9)


def map_for_pinning(address: int, size: int) -> None:
    if can_pin_private_pages():
        map_private(address, size)
    else:
        _mmap(address, size, _READ_WRITE, mmap.MAP_SHARED | mmap.MAP_ANONYMOUS)


def map_shared(
    fd: int, size: int, *, writable: bool, address: int | None = None, populate: bool = False
) -> int:
    flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0)
    return _mmap(address, size, _READ_WRITE if writable else mmap.PROT_READ, flags, fd)


def map_copy_on_write(fd: int, size: int, address: int | None = None) -> int:
    return _mmap(address, size, _READ_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE, fd)


def back_with_huge_pages(fd: int, start: int, end: int) -> None:
    """Back part of a memfd with huge pages if it can, whatever the default. Needs Linux 6.1."""
    start, end = round_up(start, HUGE_PAGE), end - end % HUGE_PAGE
    if start >= end:
        return
    address = map_shared(fd, size := max(end, MIN_SIZE_FOR_HUGE_PAGES), writable=True)
    try:
        for offset in range(start, end, HUGE_PAGE):
            os.pwrite(fd, b"\0", offset)  # The kernel skips a range that has no page at all.
        _libc.madvise(address + start, end - start, _MADV_COLLAPSE)
    finally:
        unmap(address, size)


def move(source: int, size: int, target: int) -> None:
    """Move pages to other addresses, atomically and without copying them."""
    _checked(_libc.mremap(source, size, size, _MREMAP_TO_FIXED, target), size)


def unmap(address: int, size: int) -> None:
    _libc.munmap(address, size)


def window(address: int, size: int) -> memoryview:
    """Return a view of the bytes at an address. The view does not keep them mapped."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def address_of(view: memoryview) -> int:
    return ctypes.addressof((ctypes.c_char * len(view)).from_buffer(view))
