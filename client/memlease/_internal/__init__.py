"""The private implementation of the client. docs/architecture.md lists its modules."""
