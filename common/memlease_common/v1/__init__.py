"""The protocol's messages, which `make proto` generates from proto/memlease/v1."""
