"""The code that touches memory: the CUDA driver, host pages and swap files.

Workers and the daemon's backends both use it. It knows nothing about leases.
"""
