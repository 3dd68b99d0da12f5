"""What the client and the daemon both use. Nothing in this package is a public Python API."""
