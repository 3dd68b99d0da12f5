"""Run a command on a fresh fake machine. Complaints about its use of CUDA make it fail."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile

from . import StandIn


def main():
    parser = argparse.ArgumentParser(prog="python -m standin", description=__doc__)
    parser.add_argument(
        "--capacity",
        type=int,
        nargs="+",
        action="extend",
        metavar="BYTES",
        help="one for each device (default: two devices of 256 MiB)",
    )
    parser.add_argument("--sparse", action="store_true", help="new memory is zero, not poison")
    parser.add_argument("command", nargs="+", metavar="COMMAND")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(prefix="standin-", ignore_cleanup_errors=True) as folder:
        gpus = StandIn(folder, arguments.capacity or [256 << 20] * 2, arguments.sparse)
        status = run(arguments.command, os.environ | gpus.env())
        complaints = gpus.complaints()

    for complaint in complaints:
        print(f"stand-in: {complaint}", file=sys.stderr)
    return status or int(bool(complaints))


def run(command, env):
    """The command's status, as a shell would give it."""
    process = subprocess.Popen(command, env=env)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to the command too
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    status = process.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
