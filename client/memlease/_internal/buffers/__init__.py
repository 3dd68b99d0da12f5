"""Named buffers that processes share, and the values and arrays that use their memory.

From the top down:

    watching    implements `watch`
    reading     implements `get` and `get_or_create`
    writing     implements `put`, `create` and `delete`
    buffer      `Buffer`, the public handle on a buffer
    staging     moves a model's arrays to a file, to free them before its buffer is made
    values      turns a value into a layout and bytes, and back
    pickling    pickles a value around its arrays
    structure   writes plain containers as JSON
    packing     decides where each array of a value goes
    sending     makes multiprocessing and joblib send arrays by reference
    lending     pickles a block by reference
    reducers    takes subclasses of arrays and tensors apart for a pickler
    arrays      makes a NumPy, CuPy or PyTorch array from a block
    sources     describes and copies the memory of such an array
    table       puts, gets and deletes small values without calling the daemon
    views       maps a buffer, and keeps it on its device while arrays use it
    receivers   lists the processes that may receive a pickled reference
    dtypes      converts element types to and from text
"""
