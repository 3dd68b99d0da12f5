"""The accounting and swapping that both policies share. An "array" is any framework's storage.

From the top down:

    tracker   counts one device's arrays, and evicts arrays to stay within a limit
    handles   the tracker's weak entry for an array, and the handle that owns an evictable array
    tier      copies arrays to the daemon's tiers and back, on a helper thread
    host      measures a step's host memory, and charges it to the lease
    limits    parses a budget, and finds how much memory a device has free
    backend   the interface through which a framework's arrays are read and allocated
"""
