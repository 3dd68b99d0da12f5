"""The adapter for PyTorch.

From the top down:

    step              installs the hooks below for the length of a step
    mode              the dispatch mode, which makes room for each operator and tracks its results
    convolution       splits a convolution's backward pass that does not fit
    recording         records an operator's call as a recipe for DTR, and runs it again
    saved_hooks       the saved-tensor hooks, which decide what may be evicted
    custom_functions  pins what a custom autograd function saves, if it may have kept the address
    saved             the objects that stand for autograd's saved tensors
    rng, flags        reproduce the random numbers and the global settings of a recorded call
    operators         what each operator writes and allocates, and whether it is deterministic
    special_cases     the operators that need more care than their schemas show
    backend           allocates, copies and fingerprints storages
    writes            detects writes that bypass the dispatcher
    tensors           small helpers for tensors and argument lists
"""
