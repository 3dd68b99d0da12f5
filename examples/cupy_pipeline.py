"""One process puts frames on a GPU, and another reads them there with no copy.

    python examples/cupy_pipeline.py produce &
    python examples/cupy_pipeline.py consume

Either may start first. If the consumer falls behind and the GPU fills, frames wait in host memory.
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
        ml.put(f"frames/{number}", frame, ttl=600)  # Should nobody take it, it expires.


def consume():
    for number in range(FRAMES):
        frame = ml.get(f"frames/{number}", timeout=60)  # A CuPy array, to be read only.
        ml.delete(f"frames/{number}")  # The memory stays until the array has gone too.
        print(f"frame {number}: {frame.shape}, checksum {zlib.crc32(frame.get()):08x}")


if __name__ == "__main__":
    ml.cupy.install()
    {"produce": produce, "consume": consume}[sys.argv[1]]()
