"""Runs a faulty job that you can practise diagnosing. One of its four ranks leaks and stalls.

    python examples/stalled_job.py &
    memlease top

docs/operations.md shows how to find the faulty rank, and how to limit the memory that it leaks.
"""

import multiprocessing
import time

import memlease as ml


def work(rank):
    ml.connect(tenant="training")
    blocks = [ml.alloc("4MiB", "cpu")]
    with ml.Group("trainers", 4, rank) as group:
        group.barrier()
        while rank == 2:
            blocks.append(ml.alloc("32MiB" if len(blocks) == 1 else "64KiB", "cpu"))
            time.sleep(0.1)
        group.barrier()


if __name__ == "__main__":
    for rank in range(4):
        multiprocessing.Process(target=work, args=[rank]).start()
