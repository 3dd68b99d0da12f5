"""The memlease daemon and command line. Nothing in this package is a public Python API."""

import os

# NumPy's BLAS would start a thread for each core, which nothing here uses. The variable goes again,
# so that what `memlease run` starts does not inherit it.
if "OPENBLAS_NUM_THREADS" not in os.environ:
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    import numpy  # noqa: F401

    del os.environ["OPENBLAS_NUM_THREADS"]
