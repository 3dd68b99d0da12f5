"""One GPU's use of another's memory. With no two peers, there is nothing to check."""

from cuda.bindings import driver as cu

from . import gpu
from .gpu import check
from .isolation import isolated, observe


@isolated
def test_a_peer_is_given_access_with_no_context_and_uses_it_later():
    gpu.start(0)
    has_peer = check(cu.cuDeviceGetCount()) > 1 and bool(check(cu.cuDeviceCanAccessPeer(1, 0)))
    observe("the first two GPUs are peers", has_peer, standin=True)
    assert check(cu.cuDevicePrimaryCtxGetState(0))[1]
    if not has_peer:
        return
    size = gpu.granularity()
    address = gpu.map_handle(gpu.import_and_close(gpu.export(gpu.create(size))), size)
    check(cu.cuMemSetAccess(address, size, gpu.access(gpu.READ_WRITE, device=1), 1))
    assert not check(cu.cuDevicePrimaryCtxGetState(1))[1]

    gpu.start(1)
    check(cu.cuMemsetD8(address, 7, size))
    gpu.synchronize()
    gpu.start(0)
    assert gpu.read(address, 2) == bytes([7, 7])
