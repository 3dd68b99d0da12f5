"""The private implementation of the client. docs/architecture.md describes its layers."""
