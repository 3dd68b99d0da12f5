"""The parts of `memlease.torch` that look inside a model."""
