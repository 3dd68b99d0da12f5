"""The memlease daemon and command line. Nothing in this package is a public Python API."""
