"""The backends, which allocate, free and copy the memory of each kind of pool.

base    the interface of a backend, and copying between two backends
host    host memory, and the pinned tier
cuda    GPU memory
disk    the disk tier's swap files
footers the footer at the end of each swap file

A backend's methods block. Backends know nothing about leases or buffer names.
"""
