"""Training beyond the device: what `memlease.dtr` and `memlease.lms` are made of. Private.

One rule keeps all of it safe. To evict is only to drop a reference, so an array that anyone else
can reach never leaves. The modules whose names begin with `torch_` and `arrays` are the adapters,
and the others know no framework.
"""
