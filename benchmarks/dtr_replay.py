"""Runs memlease's DTR policy on an operator log, with recomputation only.

A log has one JSON object per line, as the DTR paper's prototype writes them, and may be gzipped.
The result is the total compute divided by that of an unlimited run, or null if the budget cannot be
met.
"""

import argparse
import gzip
import json
import math
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from memlease import OutOfMemoryError
from memlease._internal.training.dtr.recipes import Recipe, Value
from memlease._internal.training.dtr.rematerialiser import Rematerialiser
from memlease._internal.training.storage.handles import Handle

Log = list[dict[str, Any]]
_NANOSECOND = 1e-9


class _Bytes:
    """Stands for an array and its backend. It has no data, as only its lifetime matters."""

    @staticmethod
    def has_users(_: object) -> bool:
        return False

    is_exposed = watch = fingerprint = has_users

    @staticmethod
    def matches(*_: object) -> bool:
        return True


@dataclass
class _View:
    """Represents a view, which costs `time` again whenever its storage has been recomputed."""

    storage: Value
    time: int
    made_from: object


class _Tensor(NamedTuple):
    handle: Handle
    views: tuple[_View, ...] = ()  # The chain of views from the storage to this tensor.


class Replay:
    def __init__(self, budget: int | None, policy: type[Rematerialiser] = Rematerialiser) -> None:
        self.policy = policy(budget, 0)
        self.compute = 0
        self._history = self.policy.keep_history()
        self._unlimited = budget is None
        self._names: dict[str, _Tensor] = {}

    def run(self, log: Log) -> "Replay":
        lines = iter(log)
        for line in lines:
            match line["INSTRUCTION"]:
                case "CONSTANT":
                    self._constant(line["NAME"], _number(next(lines)["MEMORY"]))
                case "CALL":
                    self._call(line, lines)
                case "MUTATE":
                    self._mutate(line)
                case "COPY" | "COPY_FROM":
                    self._names[line["DST"]] = self._names[line["SRC"]]
                case "RELEASE":
                    self._names.pop(line["NAME"], None)
                case "ANNOTATE":
                    pass
                case unknown:
                    raise ValueError(f"{unknown!r} is not an instruction")
        survivors = self._names.values()
        _guarded = self.policy.fetch_all([tensor.handle for tensor in survivors])
        self._remake([view for tensor in survivors for view in tensor.views])
        return self

    def _constant(self, name: str, size: int) -> None:
        self.policy.make_room(size)
        data = _Bytes()
        self._names[name] = _Tensor(self.policy.handle_for(self.policy.track(data, size), _Bytes))

    def _call(self, line: dict[str, Any], lines: Iterator[dict[str, Any]]) -> None:
        inputs, time = [self._names[name] for name in line["ARGS"]], _number(line["TIME"])
        results = [
            (name, _number(next(lines)["MEMORY"]), int(next(lines)["ALIAS"]))
            for name in line["RESULT"]
        ]
        made = iter(self._compute(inputs, [size for _, size, alias in results if alias < 0], time))
        for name, _, alias in results:
            if alias < 0:
                self._names[name] = next(made)
            else:
                handle, views = inputs[alias]
                view = _View(handle.value, time, handle.value.data)
                self._names[name] = _Tensor(handle, (*views, view))

    def _mutate(self, line: dict[str, Any]) -> None:
        names = [line["ARGS"][index] for index in line["MUTATE"]]
        inputs = [self._names[name] for name in line["ARGS"]]
        sizes = [self._names[name].handle.size for name in names]
        made = self._compute(inputs, sizes, _number(line["TIME"]))
        self._names.update(zip(names, made, strict=True))

    def _compute(self, inputs: list[_Tensor], sizes: list[int], time: int) -> list[_Tensor]:
        views = [view for tensor in inputs for view in tensor.views]
        handles = [tensor.handle for tensor in inputs]

        def run(_: object) -> list[_Bytes]:
            self._remake(views)
            self.compute += time
            return [_Bytes() for _ in sizes]

        arguments = self.policy.fetch_all(handles)
        self.policy.make_room(sum(sizes))
        results = run(arguments)
        entries = list(map(self.policy.track, results, sizes))
        # The plain peak does not include released constants that only a recipe would need.
        roots = [
            handle for handle in handles if handle.value.recipe is None and not self._unlimited
        ]
        recipe = Recipe(run, _Bytes, [handle.value for handle in handles], roots)
        self.policy.record(recipe, entries, time * _NANOSECOND, sum(sizes))
        return [_Tensor(self.policy.handle_for(entry, _Bytes)) for entry in entries]

    def _remake(self, views: list[_View]) -> None:
        for view in views:
            if view.made_from is not view.storage.data:
                self.compute, view.made_from = self.compute + view.time, view.storage.data


def _number(text: str) -> int:
    if (number := int(text)) < 0:
        raise ValueError(f"{text!r} is not a valid size or time")
    return number


def read(path: Path) -> Log:
    raw = path.read_bytes()
    text = (gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw).decode("utf-8-sig")
    log = [json.loads(line) for line in text.splitlines() if line.strip()]
    starts = [at for at, line in enumerate(log) if line.get("ANNOTATION") == "START"]
    return log[starts[0] :] if starts else log


def compute_ratio(
    log: Log, share: float, policy: type[Rematerialiser] = Rematerialiser
) -> float | None:
    """Return the compute within a `share` of the peak, relative to an unlimited run."""
    plain = Replay(None).run(log)
    if not plain.compute:
        raise ValueError("it has no operator that takes time")
    try:
        budget = int(share * plain.policy.report.peak_bytes)
        return Replay(budget, policy).run(log).compute / plain.compute
    except OutOfMemoryError:
        return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, metavar="LOG")
    parser.add_argument("--budget", type=float, required=True, metavar="RATIO", help="of the peak")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not 0 < options.budget < math.inf:
        parser.error("the budget is a share of the peak above 0, such as 0.5")
    try:
        ratio = compute_ratio(read(options.log), options.budget)
    except (OSError, EOFError, zlib.error) as error:
        parser.error(f"cannot read {str(options.log)!r}: {error}")
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration) as error:
        parser.error(f"{str(options.log)!r} is not a whole operator log: {error!r}")
    if options.json:
        print(json.dumps({"compute_ratio": ratio}))
    else:
        print("The budget cannot be met." if ratio is None else f"{ratio:.3f} times the compute")
    return 0


if __name__ == "__main__":
    sys.exit(main())
