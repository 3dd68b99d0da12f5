"""The protocol's messages and gRPC stubs, which `make proto` generates from proto/memlease/v1."""
