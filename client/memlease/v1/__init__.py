"""Code generated from proto/memlease/v1 by `make proto`."""
