"""Training within a memory budget: the implementation of `memlease.dtr` and `memlease.lms`.

From the top down:

    scope     opens and closes a step, and has a tracker for each device that the step uses
    pytorch   the adapter for PyTorch, which intercepts operators and autograd's saved tensors
    arrays    the adapter for NumPy and CuPy, whose arrays the program hands over one by one
    dtr       dynamic tensor rematerialisation, the policy that frees arrays and recomputes them
    lms       large model support, the policy that swaps arrays out and in by a plan
    storage   counts a device's arrays, enforces the limit, and copies arrays to a tier

One rule keeps all of this safe. Evicting an array only drops a reference to it, so an array that
the program can still reach never loses its data.
"""
