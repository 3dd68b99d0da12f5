"""Heaps, which obtain memory from the daemon in segments and divide it into blocks.

The allocator itself is C++, in client/native. These modules add its slow paths:

    block       `Block`, the public object for one allocation
    growth      `Heap`, which grows by asking the daemon, and releases idle memory
    kinds       the subclasses of `Heap` for GPU and pinned memory, which respect CUDA streams
    backings    maps and unmaps each kind of memory
    plans       the settings that make a heap grow before it needs to
    sleep       moves a region's heap off its device and back
    tier_copy   copies memory to a tier and back
"""
