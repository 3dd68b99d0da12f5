"""The parts of `memlease.torch` that look inside a model.

shared   stores a model's tensors in a buffer, and attaches a model to that buffer
tensors  finds and replaces the tensors of a model
"""
