"""How much a heap reserves beyond what is live, on recorded traces. No clock is involved."""

import csv
import gzip
import statistics
from collections.abc import Iterator
from pathlib import Path

import memlease as ml
import rig
from figures import Figure, Findings, GiB, size_text
from remote import Remote

CAPACITY = 40 * GiB
TRACES = Path(__file__).with_name("traces")
SMALL_TRACES = ["distilgpt2_generate_kv_cpu", "gpt2mini_train_varlen_cpu"]
_SUFFIX = ".csv.gz"


def run(quick: bool) -> Findings:
    traces = trace_names(quick)
    with (
        rig.stand_in_gpu(CAPACITY) as env,
        rig.daemon(env, cpu_capacity=CAPACITY, gpu_capacity=CAPACITY) as daemon,
        Remote(Player, daemon.address, env=env) as player,
    ):
        figures = [each for device in ("cpu", "gpu0") for each in _figures(player, device, traces)]
    note = "gpu0 is the stand-in driver's. Sizes, unlike speeds, do not depend on that."
    return Findings("peak reserved / peak live", figures, note)


def trace_names(quick: bool) -> list[str]:
    every_trace = sorted(path.name.removesuffix(_SUFFIX) for path in TRACES.glob(f"*{_SUFFIX}"))
    return SMALL_TRACES if quick else every_trace


def events_of(trace: str) -> Iterator[dict[str, str]]:
    with gzip.open(TRACES / f"{trace}{_SUFFIX}", "rt") as lines:
        yield from csv.DictReader(lines)


def _figures(player: Remote, device: str, traces: list[str]) -> list[Figure]:
    figures = []
    for trace in traces:
        reserved, live = player.peaks(trace, device)
        detail = f"{size_text(reserved)} / {size_text(live)}"
        figures.append(Figure(f"{device}: {trace}", reserved / live, "x", ("at most", 1.1), detail))
    mean = statistics.geometric_mean(figure.value for figure in figures)
    return [*figures, Figure(f"{device}: geometric mean", mean, "x", ("at most", 1.05))]


class Player:
    def __init__(self, address: Path) -> None:
        self._address = address

    def peaks(self, trace: str, device: str) -> tuple[int, int]:
        """Of reserved and of live bytes, under a new lease. No page is touched."""
        blocks = {}
        live = peak_live = backed = peak_reserved = 0
        with ml.connect(self._address) as client:
            lease = max(each["id"] for each in ml.stats()["leases"])
            for event in events_of(trace):
                size = int(event["bytes"])
                if event["op"] == "f":
                    blocks.pop(event["id"]).free()
                    live -= size
                    continue
                blocks[event["id"]] = ml.alloc(size, device)
                live += size
                peak_live = max(peak_live, live)
                # The daemon's figure moves only with the heap's, so this misses no peak.
                if backed != (backed := client._heaps[device].backed_bytes):
                    peak_reserved = max(peak_reserved, _reserved(lease))
            peak_reserved = max(peak_reserved, _reserved(lease))
            blocks.clear()
        return peak_reserved, peak_live


def _reserved(lease: int) -> int:
    return next(each["reservedBytes"] for each in ml.stats()["leases"] if each["id"] == lease)
