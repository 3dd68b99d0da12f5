"""Dynamic tensor rematerialisation (DTR), which frees an array and later recomputes it.

`rematerialiser` chooses what to evict and runs the recomputations. `recipes` is the graph of how
each array was computed.
"""
