"""Runs power iteration on a matrix that is four times as large as the memory budget.

    python examples/out_of_core.py

To run on a GPU, replace "cpu" with the GPU's name, and create the vector with CuPy.
"""

import numpy as np

import memlease as ml

SIDE, ROWS = 2048, 128

scheduler = ml.lms.lms_scheduler("cpu", gpu_memory_size="8MiB")
blocks = [scheduler.put(np.full((ROWS, SIDE), 0.5)) for _ in range(SIDE // ROWS)]

vector = np.ones(SIDE)
for _ in range(4):
    with scheduler:  # The scheduler records the first pass, and prefetches in the later passes.
        vector = np.concatenate([block.get() @ vector for block in blocks])
    eigenvalue = vector.max()
    vector /= eigenvalue

report = scheduler.report()
print(f"eigenvalue {eigenvalue:g}, from 32 MiB in {report.peak_bytes >> 20} MiB")
print(f"the last pass prefetched {report.prefetches} of the {report.swap_ins} blocks that it read")
