"""What touches memory: the CUDA driver, host pages and swap files. Private.

The daemon's backends use these too. Nothing here knows of a lease.
"""
