"""The parts of `memlease.torch` that look inside a model.

shared        stores a whole model in a buffer, and attaches to that buffer
skeletons     gives a stored model what only the caller's own process has
format1       attaches to a model that release 0.1.0 stored
source_files  deletes the stored models whose files have been removed
weights       unmaps an idle shared model's weights, and maps them again
guards        the classes that a shared tensor has while it is asleep, or must not be written to
adopting      moves a model's or an optimizer's tensors into a region
tensors       finds and replaces the tensors of a model
"""
