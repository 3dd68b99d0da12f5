"""One process puts frames on a GPU, and another process reads them there without copying them.

    python examples/cupy_pipeline.py produce &
    python examples/cupy_pipeline.py consume

Either process may start first. If the consumer falls behind and the GPU fills up, the daemon swaps
the waiting frames to host memory.
"""

import sys
import zlib

import cupy
import numpy as np

import memlease as ml

FRAMES = 16


def produce():
    for number in range(FRAMES):
        frame = cupy.asarray(np.full((1080, 1920, 3), number, "uint8"))  # Your kernels go here.
        ml.put(f"frames/{number}", frame, ttl=600)  # An unread frame expires after ten minutes.


def consume():
    for number in range(FRAMES):
        frame = ml.get(f"frames/{number}", timeout=60)  # This CuPy array must not be written to.
        ml.delete(f"frames/{number}")  # The memory stays valid until `frame` is freed.
        print(f"frame {number}: {frame.shape}, checksum {zlib.crc32(frame.get()):08x}")


if __name__ == "__main__":
    ml.cupy.install()
    {"produce": produce, "consume": consume}[sys.argv[1]]()
