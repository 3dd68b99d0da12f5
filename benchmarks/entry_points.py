"""The heap's C entry points beside glibc's malloc, on the recorded traces. No page is touched."""

import ctypes
from collections.abc import Iterator
from functools import partial

import numpy as np

import memlease as ml
import rig
from figures import Figure, Findings, ratio
from fragmentation import CAPACITY, events_of, trace_names

_GET_HANDLER = 305  # The place of PyDataMem_GetHandler in NumPy's table.


def run(quick: bool) -> Findings:
    bare = rig.bare()
    bare.replay.restype = ctypes.c_bool
    with rig.daemon(cpu_capacity=CAPACITY) as daemon, ml.connect(daemon.address):
        figures = [
            figure
            for trace in trace_names(quick)
            for figure in _figures(bare, trace, rounds=1 if quick else 15)
        ]
    note = "These are the functions that NumPy calls, called from C, on a warm heap."
    return Findings("allocate and free from C", figures, note)


def _figures(bare: ctypes.PyDLL, trace: str, rounds: int) -> Iterator[Figure]:
    events = _events(trace)
    pairs = len(events) // 2
    blocks = (ctypes.c_void_p * pairs)()

    def per_pair(handler: object) -> float:
        def replay() -> None:
            if not bare.replay(handler, events.ctypes, ctypes.c_int64(len(events)), blocks):
                raise MemoryError(f"{trace} does not fit")

        return rig.seconds(replay) / pairs

    with ml.numpy.install():
        handlers = {"ours": _numpys_handler(), "glibc": bare.glibc}
        times = rig.interleave({k: partial(per_pair, each) for k, each in handlers.items()}, rounds)
    ml.release_all()
    yield Figure(f"{trace}: a pair", times["ours"] * 1e9, "ns", ("under", 100))
    yield ratio(f"{trace}: over glibc's", times["ours"], times["glibc"], ("at most", 1))


def _events(trace: str) -> np.ndarray:
    """As bare.cpp reads them. What the trace leaves alive is freed at the end."""
    events, live, count = [], {}, 0
    for event in events_of(trace):
        if event["op"] == "f":
            events.append((live.pop(event["id"]), -1))
        else:
            events.append((live.setdefault(event["id"], count), int(event["bytes"])))
            count += 1
    return np.array([*events, *((block, -1) for block in live.values())], np.int64)


def _numpys_handler() -> ctypes.c_void_p:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_in = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
    table = pointer_in(np._core._multiarray_umath._ARRAY_API, None)
    function = ctypes.cast(table, ctypes.POINTER(ctypes.c_void_p))[_GET_HANDLER]
    handler = pointer_in(ctypes.PYFUNCTYPE(ctypes.py_object)(function)(), b"mem_handler")
    if ctypes.string_at(handler) != b"memlease":
        raise RuntimeError("NumPy's handler is not memlease's")
    return ctypes.c_void_p(handler)
