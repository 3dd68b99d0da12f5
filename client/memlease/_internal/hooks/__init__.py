"""The Python half of the frameworks' allocators. Private.

client/native serves CuPy and NumPy from warm heaps, and calls `serving` for all else. PyTorch keeps
its own allocators: `torch_cuda` and `torch_host` work beneath them, `torch_cache` looks after what
they keep idle, and `torch_pools` puts CUDA tensors in regions. `site` is how `memlease run` reaches
a program.
"""
