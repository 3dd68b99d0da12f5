"""Draws top.svg: `memlease top` over a real daemon and real workers, on the host."""

import multiprocessing
import re
import sys
from pathlib import Path

from rich.console import Console

import memlease as ml
from memlease_server.cli.daemons import Daemon
from memlease_server.cli.inspect import commands
from memlease_server.cli.top import screen

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "benchmarks"))


def work(address, tenant, live, asleep, ready):
    ml.connect(address, tenant=tenant)
    with ml.region("model", "cpu") as model:
        _weights = ml.alloc(asleep, "cpu")
    model.sleep()
    _kept, idle = ml.alloc(live, "cpu"), ml.alloc("100MiB", "cpu")
    idle.free()
    ready.wait()
    ready.wait()


def main():
    import rig

    jobs = [("training", "1300MiB", 0), ("serving", "700MiB", 0), ("eval", "150MiB", "600MiB")]
    with rig.daemon(cpu_capacity="4GiB", swap_capacity="4GiB") as daemon:
        ready = multiprocessing.Barrier(len(jobs) + 1)
        for job in jobs:
            multiprocessing.Process(target=work, args=(daemon.address, *job, ready)).start()
        with ml.Client(daemon.address) as client:
            client.put("checkpoint", bytes(400 << 20)).swap_out()
            client.put("weights", bytes(500 << 20))
        ready.wait()
        console = Console(record=True, width=88, force_terminal=True)
        stats = (connection := Daemon(str(daemon.address))).stats()
        console.print(screen(stats, commands(connection, stats)))
        ready.wait()
    picture = console.export_svg(title="memlease top")
    # It should load no font from elsewhere.
    (HERE / "top.svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))


if __name__ == "__main__":
    main()
