"""What a request costs, and what the daemon weighs, with many leases and buffers."""

import contextlib
import itertools
import os
import resource
from functools import partial

import numpy as np
import psutil

import memlease as ml
import rig
from figures import Figure, Findings, KiB, ratio
from memlease.v1.lease_pb2 import Hello
from memlease.v1.memory_pb2 import OpenLeaseRequest
from memlease_common.transport.local import LocalTransport
from memlease_common.wire import close_all

_VALUE = np.ones(1, rig.LONG_DTYPE)
_REQUESTS = {
    "put and delete": "client.put('x', value, persistent=False); client.delete('x')",
    "get": "client.get('0')",
    "grow a heap and give it back": "client.alloc(1 << 20, 'cpu').free(direct=True)",
}


def run(quick: bool) -> Findings:
    leases, wanted, count, rounds = (20, 300, 10, 1) if quick else (1000, 100_000, 200, 9)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20), hard))
    with contextlib.ExitStack() as stack:
        empty, full = (stack.enter_context(rig.daemon()) for _ in range(2))
        clients = {each: stack.enter_context(ml.Client(each.address)) for each in (empty, full)}
        link, process = LocalTransport(full.address), psutil.Process(full.pid)
        for _ in range(leases):
            stream = stack.enter_context(contextlib.closing(link.open_stream()))
            hello, fds = Hello(key=os.urandom(16)), []
            stream.send(OpenLeaseRequest(hello=hello), wait=True)
            stream.receive(fds, forever=True)
            close_all(fds)

        clients[empty].put("0", _VALUE, persistent=False)
        buffers = min(wanted, clients[full].stats()["descriptorsLeft"] - 10)
        before = process.memory_info().rss
        for number in range(buffers):
            clients[full].put(str(number), _VALUE, persistent=False)
        each = ((process.memory_info().rss - before) / buffers - len(rig.FIELD)) / KiB
        rig.require_no_table(clients[full])

        figures = [
            Figure(
                "the daemon's memory for each buffer, less its field's name",
                each,
                "KiB",
                ("under", 2),
            )
        ]
        for what, statement in _REQUESTS.items():
            timed = partial(rig.repeated, statement, count)
            times = rig.interleave(
                {d: timed(client=c, value=_VALUE) for d, c in clients.items()}, rounds
            )
            figures.append(
                ratio(f"{what}: full / empty", times[full], times[empty], ("at most", 2))
            )
    sizes = (20, 320) if quick else (1000, 16_000)
    figures += [_full_device(*sizes, count, rounds, refused=each) for each in (False, True)]
    note = f"{leases:,} leases and {buffers:,} buffers, with a limit of {hard:,} descriptors."
    return Findings("many leases and buffers", figures, note)


def _full_device(few: int, many: int, count: int, rounds: int, *, refused: bool) -> Figure:
    """Each put sends another buffer to disk, or is refused because all are in use."""
    with contextlib.ExitStack() as stack:
        variants, views = {}, list[object]()
        for resident in few, many:
            daemon = stack.enter_context(rig.daemon(cpu_capacity=f"{resident * rig.PAGE}B"))
            client = stack.enter_context(ml.Client(daemon.address))
            names = itertools.count()
            for _ in range(resident):
                client.put(str(next(names)), _VALUE, persistent=False)
            views += [client.get(str(each)) for each in range(resident * refused)]
            put = partial(_put_in_vain if refused else ml.Client.put, client)
            statement = "put(str(next(names)), value, persistent=False)"
            variants[resident] = rig.repeated(statement, count, put=put, names=names, value=_VALUE)
        times = rig.interleave(variants, rounds)
    what = f"{'refused ' * refused}put on a full device: among {many:,} buffers / among {few:,}"
    # A refusal takes time in step with the views that the caller itself holds.
    return ratio(what, times[many], times[few], None if refused else ("at most", 2))


def _put_in_vain(client: ml.Client, name: str, value: object, persistent: bool) -> None:
    with contextlib.suppress(ml.OutOfMemoryError):
        client.put(name, value, persistent=persistent)
        raise AssertionError("the device was not full")
