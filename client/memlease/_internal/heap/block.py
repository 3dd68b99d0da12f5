"""Blocks, and the protocols by which frameworks take them."""

from typing import Any, NoReturn

import numpy

from memlease._internal import native, streams
from memlease_common.drivers.cuda import LEGACY_STREAM, PER_THREAD_STREAM, Gpu

_DLPACK_CPU, _DLPACK_CUDA = 1, 2


class Block(native.Block):
    """Memory from `alloc`. It is freed when it is dropped.

    On the host it has the buffer protocol, on a GPU the CUDA array interface, and DLPack on both.
    """

    __slots__ = ()

    @property
    def device(self) -> str:
        """One of "cpu", "cpu_pinned" and "cpu_shared", or "gpu" and this process's ordinal."""
        name: str = self._owner.device
        return name

    def free(self, direct: bool = False) -> None:
        """Frees it now or, if an array was ever made of it, once it and its arrays are collected.

        With `direct`, the memory goes on to the system, as far as no other block shares its
        segments. Freeing twice is harmless. Any other use afterwards raises `ValueError`.
        """
        if self._free() and (direct or not self._owner.is_pooled):
            self._owner.give_back(self._address)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        gpu = self._owner.gpu
        if gpu is None:
            raise AttributeError("this block is on the host: use numpy.asarray()")
        # A consumer waits for the stream that we name, and then goes on with its own.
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
        # NumPy comes here when the buffer protocol has failed, and would make an array of objects.
        return numpy.asarray(memoryview(self), *arguments, **keywords)

    def __deepcopy__(self, _: object = None) -> NoReturn:
        raise TypeError("a block cannot be copied: copy an array over it")

    __copy__ = __deepcopy__

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._owner.gpu
        return (_DLPACK_CUDA, gpu.ordinal) if gpu else (_DLPACK_CPU, 0)

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> object:
        gpu = self._owner.gpu
        if gpu is None:
            return numpy.frombuffer(self, numpy.uint8).__dlpack__(stream=stream, **options)
        if options.get("copy") or options.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError("a block is exported where it is: copy the array afterwards")
        streams.watch_captures()  # The consumer may have been imported only now.
        address = self._export()
        if stream != -1:
            consumer = stream or LEGACY_STREAM
            producer = self._share_with(gpu, consumer)
            if producer not in (None, consumer):
                gpu.order(producer, consumer)
        return native.cuda_capsule(self, address, self.size, gpu.ordinal)

    def _share_with(self, gpu: Gpu, consumer: int) -> int | None:
        """Notes who else uses it. Gives the stream to wait for, or waits here and gives None."""
        if self._stream == native.IDLE:
            return None
        producer = streams.handle_of(self._stream)
        if self._stream != native.tag_of(consumer):
            self._stream = native.MANY
            is_default = producer in (LEGACY_STREAM, PER_THREAD_STREAM)
            if not is_default and producer not in self._owner.streams_to_ask():
                producer = None  # It may have been destroyed.
        if producer is None:
            streams.finish_work(gpu)
        return producer

    def __repr__(self) -> str:
        where = "freed" if self._freed else f"at {self._address:#x}"
        return f"<memlease.Block of {self.size} bytes on {self.device}, {where}>"


native.untrack_blocks(Block)  # That would be a quarter of a warm allocation's time.
