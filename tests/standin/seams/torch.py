"""Carries the CUDA runtime calls of PyTorch's CUDA build to the stand-in driver.

PyTorch links the runtime dynamically, so a library that is already in the global scope wins each
symbol it defines. The real runtime still loads, and serves the rest.
"""

import ctypes
from pathlib import Path

from .. import build


def install(spec):
    package = Path(spec.origin).parent
    if (package / "lib" / "libc10_cuda.so").exists():
        ctypes.CDLL(str(build.torch_seam(package.parent)), mode=ctypes.RTLD_GLOBAL)
        ctypes.CDLL(str(build.nvml()))  # PyTorch then finds it by its name.
