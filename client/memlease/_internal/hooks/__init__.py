"""The Python side of the hooks that connect each framework's allocator to memlease.

Native code serves CuPy, NumPy and PyTorch's host tensors from a heap's idle memory. On a GPU,
PyTorch keeps its own caching allocator, and memlease intercepts that allocator's CUDA calls.

    serving          the slow path that native code calls when a heap cannot serve it
    torch_cuda       installs the hook for PyTorch's GPU memory
    torch_host       installs the hook for PyTorch's host memory
    torch_cache      charges for the memory that PyTorch caches, and reclaims it
    torch_pools      places CUDA tensors in regions
    torch_settings   turns off PyTorch's expandable segments inside a region
    site/            installs the hooks in a program that `memlease run` starts
"""
