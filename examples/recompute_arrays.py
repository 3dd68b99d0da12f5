"""Checks the states of a long simulation in reverse order, with memory for only a few of them.

    python examples/recompute_arrays.py

The other states are freed, and recomputed when they are needed. To run on a GPU, replace NumPy with
CuPy.
"""

import numpy as np

import memlease as ml


def diffuse(field):
    return (np.roll(field, 1) + field + np.roll(field, -1)) / 3


with ml.dtr.budget("12MiB") as run:
    states = [ml.dtr.array(np.linspace, 0, 1, 1 << 17)]  # Each state takes 1 MiB.
    for _ in range(63):
        states.append(ml.dtr.array(diffuse, states[-1]))
    while states:
        assert np.isclose(states.pop().get().mean(), 0.5)

report = run.report()
print(f"64 MiB of states in {report.peak_bytes >> 20} MiB, with {report.evictions} evictions")
