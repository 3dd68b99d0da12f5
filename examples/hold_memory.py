"""Holds some memory for a minute, so that `memlease ps` has a worker to show.

python examples/hold_memory.py 64MiB
"""

import sys
import time

import memlease as ml

block = ml.alloc(sys.argv[1])
print(f"holding {block.size} bytes on {block.device}", flush=True)
time.sleep(60)
