"""A strict stand-in for the CUDA driver, so that real CUDA code runs on machines with no GPU.

It is a test double and never a back end. It moves bytes and runs no kernels, and wherever a real
driver's behaviour is unclear it takes the least forgiving reading.

    driver/     libcuda.so.1
    seams/      what carries CuPy's and PyTorch's CUDA runtime calls to that driver
    site/       the sitecustomize that installs a seam when its library is imported
"""

from .machine import StandIn

__all__ = ["StandIn"]
