"""Runs memlease's DTR core on an operator log, with recomputation only.

A log has one JSON object a line, as the DTR paper's prototype writes them, and may be gzipped.
The result is all the compute over that of an unlimited run, or null if the budget cannot be met.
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
from memlease._internal.training.storage.tracker import Keep

Log = list[dict[str, Any]]
_NANOSECOND = 1e-9


class _Bytes:
    """An array with nothing in it. The core goes by its lifetime, as it does with a real one."""

    @staticmethod
    def has_users(_: object) -> bool:
        return False

    is_exposed = watch = fingerprint = has_users

    @staticmethod
    def matches(*_: object) -> bool:
        return True


@dataclass
class _View:
    """It has to be made again whenever its storage has been, and that counts."""

    storage: Value
    time: int
    made_from: object


class _Tensor(NamedTuple):
    keep: Keep
    views: tuple[_View, ...] = ()  # The steps from its storage to it.


class Replay:
    def __init__(self, budget: int | None, core: type[Rematerialiser] = Rematerialiser) -> None:
        self.core = core(budget, 0)
        self.compute = 0
        self._interest = self.core.interest()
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
        _pinned = self.core.fetch_all([tensor.keep for tensor in survivors])
        self._remake([view for tensor in survivors for view in tensor.views])
        return self

    def _constant(self, name: str, size: int) -> None:
        self.core.make_room(size)
        data = _Bytes()
        self._names[name] = _Tensor(self.core.keep(self.core.track(data, size), _Bytes))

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
                keep, views = inputs[alias]
                view = _View(keep.value, time, keep.value.data)
                self._names[name] = _Tensor(keep, (*views, view))

    def _mutate(self, line: dict[str, Any]) -> None:
        names = [line["ARGS"][index] for index in line["MUTATE"]]
        inputs = [self._names[name] for name in line["ARGS"]]
        sizes = [self._names[name].keep.size for name in names]
        made = self._compute(inputs, sizes, _number(line["TIME"]))
        self._names.update(zip(names, made, strict=True))

    def _compute(self, inputs: list[_Tensor], sizes: list[int], time: int) -> list[_Tensor]:
        views = [view for tensor in inputs for view in tensor.views]
        keeps = [tensor.keep for tensor in inputs]

        def run(_: object) -> list[_Bytes]:
            self._remake(views)
            self.compute += time
            return [_Bytes() for _ in sizes]

        arguments = self.core.fetch_all(keeps)
        self.core.make_room(sum(sizes))
        results = run(arguments)
        cells = list(map(self.core.track, results, sizes))
        # The plain peak does not include released constants that only a recipe would need.
        roots = [keep for keep in keeps if keep.value.recipe is None and not self._unlimited]
        recipe = Recipe(run, _Bytes, [keep.value for keep in keeps], roots)
        self.core.record(recipe, cells, time * _NANOSECOND, sum(sizes))
        return [_Tensor(self.core.keep(cell, _Bytes)) for cell in cells]

    def _remake(self, views: list[_View]) -> None:
        for view in views:
            if view.made_from is not view.storage.data:
                self.compute, view.made_from = self.compute + view.time, view.storage.data


def _number(text: str) -> int:
    if (number := int(text)) < 0:
        raise ValueError(f"{text!r} is no size or time")
    return number


def read(path: Path) -> Log:
    raw = path.read_bytes()
    text = (gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw).decode("utf-8-sig")
    log = [json.loads(line) for line in text.splitlines() if line.strip()]
    starts = [at for at, line in enumerate(log) if line.get("ANNOTATION") == "START"]
    return log[starts[0] :] if starts else log


def compute_ratio(
    log: Log, share: float, core: type[Rematerialiser] = Rematerialiser
) -> float | None:
    """With a budget of this share of the peak."""
    plain = Replay(None).run(log)
    if not plain.compute:
        raise ValueError("it has no operator that takes time")
    try:
        budget = int(share * plain.core.report.peak_bytes)
        return Replay(budget, core).run(log).compute / plain.compute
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
