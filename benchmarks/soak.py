"""Twenty minutes of work, in which a worker is killed every two seconds. See `make soak`."""

import random
import statistics
import time

import psutil

import rig
from churn import Crew, wait_until
from figures import Figure, Findings, MiB


def run(quick: bool) -> Findings:
    seconds, pause = (2, 0.2) if quick else (20 * 60, 2)
    chance, samples = random.Random(0), []
    with rig.daemon() as daemon:
        # At a steady pace, since the cache's descriptors follow the rate of work.
        crew = Crew(daemon.address, 8, seed=0, meet=False, pause=0.1)
        process = psutil.Process(daemon.pid)
        wait_until(lambda: all(crew.steps) or not crew.errors.empty())
        end = time.monotonic() + seconds
        while time.monotonic() < end or len(samples) < 10:
            time.sleep(pause)
            memory = process.memory_info()
            samples.append((memory.rss - memory.shared, process.num_fds(), process.num_threads()))
            crew.replace(chance.randrange(crew.size))
        errors, wrong = crew.finish()

    # The first fifth fills the caches, the ring of events and the pools of threads.
    fifth = len(samples) // 5
    early, late = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (samples[fifth : 2 * fifth], samples[-fifth:])
    )
    figures = [
        Figure(
            f"the daemon's {what}: last fifth / second",
            after / before,
            "x",
            ("at most", 1.1),
            detail,
        )
        for (what, unit, scale), before, after in zip(
            [("memory", " MiB", MiB), ("descriptors", "", 1), ("threads", "", 1)],
            early,
            late,
            strict=True,
        )
        for detail in [f"{after / scale:.4g}{unit} / {before / scale:.4g}{unit}"]
    ]
    detail = errors[0] if errors else f"{sum(crew.steps):,} steps and {len(samples)} kills"
    figures.append(Figure("errors and wrong bytes", len(errors), "", ("at most", 0), detail))
    figures.append(Figure("the accounting is off by", wrong, "bytes", ("at most", 0)))
    return Findings("a soak with worker kills", figures)
