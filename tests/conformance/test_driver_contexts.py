"""Which calls need a context, whose context it is, and what one costs."""

import os

from cuda.bindings import driver as cu

from memlease_common.drivers.probe import uuid_of

from . import gpu
from .gpu import MIB, OK, Status, check, status
from .isolation import CONTEXT_BYTES, isolated, observe, seconds_taken
from .process import Process


@isolated
def test_creating_exporting_and_releasing_need_no_context():
    assert status(cu.cuDeviceGetCount()) == Status.CUDA_ERROR_NOT_INITIALIZED
    gpu.init()
    size = gpu.granularity()
    handle = gpu.create(size)
    fd = gpu.export(handle)

    code, address = cu.cuMemAddressReserve(size, 0, 0, 0)
    outcomes = {
        "import": status(cu.cuMemImportFromShareableHandle(fd, gpu.POSIX_FD)),
        "reserve": code,
        "map": status(cu.cuMemMap(address or 0, size, 0, handle, 0)),
        "set access": status(cu.cuMemSetAccess(address or 0, size, gpu.access(gpu.READ_WRITE), 1)),
        "unmap": status(cu.cuMemUnmap(address or 0, size)),
    }
    for call, outcome in outcomes.items():
        observe(f"{call} with no context", outcome, standin=OK)

    gpu.release(handle)
    _, active = check(cu.cuDevicePrimaryCtxGetState(0))
    assert not active


@isolated
def test_a_thread_has_no_context_until_it_pushes_one():
    context = gpu.start()
    address = gpu.allocate(MIB)
    pages = gpu.memfd_pages(MIB)

    def without_a_context():
        for result in (cu.cuMemGetInfo(), cu.cuMemAlloc(MIB), cu.cuStreamCreate(0)):
            assert status(result) == Status.CUDA_ERROR_INVALID_CONTEXT
        outcomes = {
            "synchronize": cu.cuCtxSynchronize(),
            "copy": cu.cuMemcpyHtoD(address, b"x", 1),
            "memset": cu.cuMemsetD8(address, 0, 1),
            "register": cu.cuMemHostRegister(gpu.address_of(pages), MIB, 0),
        }
        for call, (code,) in outcomes.items():
            observe(f"{call} with no context", code, standin=Status.CUDA_ERROR_INVALID_CONTEXT)

    def with_a_pushed_context():
        check(cu.cuCtxPushCurrent(context))
        assert int(check(cu.cuCtxGetDevice())) == 0
        gpu.write(address, b"pushed")
        assert int(check(cu.cuCtxPopCurrent())) == context
        assert int(check(cu.cuCtxGetCurrent())) == 0

    gpu.in_new_thread(without_a_context)
    gpu.in_new_thread(with_a_pushed_context)
    assert gpu.read(address, 6) == b"pushed"


@isolated
def test_a_context_costs_device_memory():
    with Process() as newcomer:
        gpu.start()
        before = gpu.free_bytes()
        seconds = newcomer.call(seconds_taken, gpu.start)
        cost = before - gpu.free_bytes()
    assert cost > 0
    observe("a context, MiB", cost // MIB, standin=CONTEXT_BYTES // MIB)
    observe("cuInit and a context, ms", round(seconds * 1e3))


@isolated
def test_a_forked_child_cannot_use_cuda_and_leaves_its_parent_unharmed():
    gpu.start()
    address = gpu.map_new(gpu.granularity())
    gpu.write(address, b"parent")

    child = os.fork()
    if child == 0:
        os._exit(min(int(status(cu.cuMemAlloc(MIB))), 255))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert code != 0
    observe("cuMemAlloc after a fork", code, standin=Status.CUDA_ERROR_NOT_INITIALIZED)
    assert gpu.read(address, 6) == b"parent"


def try_to_make_a_context():
    gpu.init()
    return status(cu.cuDevicePrimaryCtxRetain(0))


@isolated
def test_the_attributes_say_whether_a_second_process_can_have_a_context():
    def attribute(name):
        return check(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, name), 0))

    with Process() as second:
        gpu.start()
        outcome = second.call(try_to_make_a_context)
    mode = attribute("CU_DEVICE_ATTRIBUTE_COMPUTE_MODE")
    mps = attribute("CU_DEVICE_ATTRIBUTE_MPS_ENABLED")
    assert (outcome == OK) == (not mode or bool(mps)), (outcome, mode, mps)
    observe("compute mode", cu.CUcomputemode(mode))
    observe("MPS", bool(mps), standin=False)
    observe("MIG", b" MIG " in check(cu.cuDeviceGetName(128, 0)), standin=False)

    # Under MIG, instances of one card must not share a name on the wire.
    count = check(cu.cuDeviceGetCount())
    assert len(set(map(uuid_of, range(count)))) == count
