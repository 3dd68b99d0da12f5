"""The Python half of the frameworks' allocators. Private.

client/native serves them from warm heaps, and calls `serving` for all else. `torch_allocator` and
`torch_statistics` change PyTorch, and `site` is how `memlease run` reaches a program.
"""
