"""Carries the CUDA runtime calls of PyTorch's CUDA build to the stand-in driver.

PyTorch links the runtime dynamically, so a library that is already in the global scope wins each
symbol it defines. The real runtime still loads, and serves the rest.
"""

import ctypes
from pathlib import Path

from .. import build


def install(spec):
    if (Path(spec.origin).parent / "lib" / "libc10_cuda.so").exists():
        ctypes.CDLL(str(build.torch_seam()), mode=ctypes.RTLD_GLOBAL)
