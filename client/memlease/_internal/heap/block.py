"""`Block`, and the protocols through which frameworks make arrays from a block."""

import functools
from typing import Any, NoReturn

import numpy

from memlease._internal import native, streams
from memlease_common.drivers.cuda import LEGACY_STREAM, PER_THREAD_STREAM, Gpu
from memlease_common.tasks import run_off_main_thread

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


class Block(native.Block):
    """A piece of memory that `alloc` returns. It is freed when the object is collected.

    A host block supports the buffer protocol, and a GPU block the CUDA array interface. Both
    support DLPack.
    """

    __slots__ = ()

    @property
    def device(self) -> str:
        """The device: "cpu", "cpu_pinned", "cpu_shared", or "gpuN" for this process's GPU N."""
        name: str = self._owner.device
        return name

    def free(self, direct: bool = False) -> None:
        """Free the block. Freeing twice is harmless, but any other later use raises `ValueError`.

        If an array was ever made from the block, the memory is freed only once the block and its
        arrays have been collected. With `direct`, the memory returns to the system instead of
        staying in the heap, except for segments that other blocks share.
        """
        if self._free() and (direct or not self._owner.is_pooled) and self._owner.session.usable:
            run_off_main_thread(functools.partial(self._owner.release_idle, around=self._address))

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        gpu = self._owner.gpu
        if gpu is None:
            raise AttributeError("this block is on the host: use numpy.asarray()")
        # The consumer waits for this stream before it uses the block on its own stream.
        stream = self._share_with(gpu, streams.current(gpu)[0])
        return {
            "version": 3,
            "shape": (self.size,),
            "typestr": "|u1",
            "data": (self._export(), False),
            "strides": None,
            "stream": stream,
        }

    def __array__(self, *arguments: Any, **keywords: Any) -> Any:
        # Without this, NumPy would make an array of objects when the buffer protocol fails.
        return numpy.asarray(memoryview(self), *arguments, **keywords)

    def __deepcopy__(self, _: object = None) -> NoReturn:
        raise TypeError("a block cannot be copied: make an array from it, and copy the array")

    __copy__ = __deepcopy__

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._owner.gpu
        return (_DLPACK_CUDA, gpu.ordinal) if gpu else (_DLPACK_CPU, 0)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> object:
        gpu = self._owner.gpu
        if gpu is None:
            return numpy.frombuffer(self, numpy.uint8).__dlpack__(stream=stream, **options)
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("a block cannot be copied or moved on export: copy the array instead")
        streams.watch_captures()  # The consumer may have been imported only now.
        address = self._export()
        if stream != -1:
            consumer = stream or LEGACY_STREAM
            producer = self._share_with(gpu, consumer)
            if producer not in (None, consumer):
                gpu.order(producer, consumer)
        return native.cuda_capsule(self, address, self.size, gpu.ordinal)

    def _share_with(self, gpu: Gpu, consumer: int) -> int | None:
        """Record that the stream `consumer` uses the block, and return the stream to wait for.

        If that stream is not known, this synchronises the device itself and returns None.
        """
        if self._stream == native.IDLE:
            return None
        producer = streams.handle_of(self._stream)
        if self._stream != native.tag_of(consumer):
            self._stream = native.MANY
            is_default = producer in (LEGACY_STREAM, PER_THREAD_STREAM)
            if not is_default and producer not in self._owner.valid_streams():
                producer = None  # The stream may have been destroyed.
        if producer is None:
            streams.synchronize(gpu)
        return producer

    def __repr__(self) -> str:
        where = "freed" if self._freed else f"at {self._address:#x}"
        return f"<memlease.Block of {self.size} bytes on {self.device}, {where}>"


native.untrack_blocks(Block)  # Tracking by the collector would take a quarter of `alloc`'s time.
