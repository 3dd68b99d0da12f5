"""Serving PyTorch's host tensors from the `cpu` heap."""

import functools

import torch

from memlease._internal import native
from memlease._internal.heap.growth import Heap
from memlease._internal.hooks import serving, torch_cache
from memlease_common.errors import Error


@functools.cache
def install() -> None:
    if not native.hook_torch_host(torch_cache.library("c10"), _find_heap):
        raise Error(
            f"this build of PyTorch {torch.__version__} has a host allocator of its own, so "
            "memlease cannot serve its host tensors. Cap only the GPUs, or make tensors with "
            "memlease.empty(..., like='torch')"
        )
    serving.hooked_on_host.add("torch")
    if torch.version.cuda:
        native.hook_torch_pinned(torch_cache.library("torch_cuda"))


def _find_heap(reconnect: bool) -> Heap | bytes:
    """Return this thread's host heap, or the reason for a failure. See routes.hpp."""
    try:
        heap = serving.heap_for(native.CPU, to_grow=reconnect)
        if reconnect:
            heap.session.channel.wait()  # The heap may be a region of another client.
        if torch.version.cuda:
            torch_cache.charge_pinned()
        return heap
    except Error as error:
        return serving.failure(error)[1]
