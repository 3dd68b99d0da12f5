"""Giving a tenant a table of small values, and reaching into it as any of its clients could."""

import mmap

import numpy as np

from harness import wait_until
from memlease._internal.client import default_client
from memlease.v1 import memory_pb2 as pb

KEEPER = "keeper"  # A value that keeps the table from being freed.


def open_table(client=None, size=100):
    """Returns once this client puts values of this size without the daemon."""
    client = client or default_client()

    def is_open():
        client.put(KEEPER, bytes(size), replace=True)
        table = client._connector.session().table
        return table and table.client.put(KEEPER, b"", bytes(size), True, True)

    wait_until(is_open, "a table")


def is_in_table(name, client=None):
    client = client or default_client()
    table = client._connector.session().table
    return bool(table and table.find(name))


def sweep(client=None):
    """The daemon sweeps a small table whenever it is asked for room."""
    call(client, "OpenTable", pb.OpenTableRequest(size_bytes=1))


def call(client, method, request, accept=None):
    return (client or default_client())._connector.session().call(method, request, accept)


def map_table(size, client=None):
    """The directory, and a slab for values of this size, as writable memory."""
    table = call(client, "OpenTable", pb.OpenTableRequest(size_bytes=size))

    def accept(response, fds):
        return mmap.mmap(fds[0], response.buffer.size_bytes)

    ids = filter(None, [table.directory_id, table.slab_id])
    requests = [pb.OpenBufferRequest(id=each, writable=True, need_descriptor=True) for each in ids]
    return [call(client, "OpenBuffer", request, accept) for request in requests]


def stamped(number, size=4096):
    """A value that shows whether it is whole."""
    return np.full(size // 8, number, "int64")


def stamp_of(value):
    assert (value == value[0]).all(), "the value is a mix of two"
    return int(value[0])
