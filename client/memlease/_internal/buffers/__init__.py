"""Named buffers that processes share, and the arrays that use their memory.

From the top down:

    sharing     implements `put`, `get` and `create`
    buffer      `Buffer`, the public handle on a buffer
    values      lays out a value in a buffer, and rebuilds the value from that layout
    arrays      makes a NumPy, CuPy or PyTorch array from a block
    lending     pickles shared blocks and their arrays by reference
    views       maps a buffer, and keeps it on its device while arrays use it
    receivers   lists the processes that may receive a pickled reference
    dtypes      converts element types to and from text
"""
