"""What memlease relies on the CUDA driver for, checked through cuda-bindings alone.

The suite runs against the stand-in, or against the real driver with `pytest --real-gpu`. An
`assert` states what must hold on both. `observe()` records what a real driver is free to decide,
as a property in the JUnit report. Where the two differ, the real driver wins: correct the stand-in.
"""
