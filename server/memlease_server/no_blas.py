"""Import this before the client, whose NumPy would start a BLAS thread for each core."""

import os

# The variable goes again, so that what `memlease run` starts does not inherit it.
if "OPENBLAS_NUM_THREADS" not in os.environ:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import numpy  # noqa: F401

    del os.environ["OPENBLAS_NUM_THREADS"]
