"""DTR and LMS on a GPU. Only the tests that are marked `real_gpu` run kernels: the rest copy."""

import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import drop, fill, has_pattern, held, hold, pattern

SIZE = 3 * MiB + 5  # More than the block that it passes through, and not whole pages.


@pytest.mark.parametrize("tier", ["pinned_host", "disk"])
@pytest.mark.gpu_first
def test_a_loop_over_more_cupy_arrays_than_fit(box, transport, tier):
    def loop():
        scheduler = ml.lms.lms_scheduler("gpu0", gpu_memory_size=5 * SIZE)
        hold("parts", parts := [scheduler.put(pattern(SIZE, seed)) for seed in range(8)])
        for number in range(3):
            with scheduler:
                for seed, part in enumerate(parts):
                    assert has_pattern(part.get(), seed + 10 * number)
                    fill(part.get(writable=True), seed + 10 * number + 10)
        return scheduler.report()

    if tier == "disk":
        box.serve(pinned_capacity=0)
    worker = box.worker()
    report = worker(loop)
    assert report.planned and report.prefetches and report.peak_bytes <= 5 * SIZE
    assert box.used(tier) >= 3 * SIZE
    worker(drop)
    box.wait_for_used(0, tier)


@pytest.mark.gpu_first
def test_cupy_arrays_are_recomputed(box):
    def chain():
        import cupy

        def copy(source):
            target = cupy.empty_like(source)
            target.data.copy_from_device(source.data, SIZE)
            return target

        with ml.dtr.budget(4 * SIZE, swap=False) as step:
            links = [ml.dtr.array(lambda: fill(cupy.empty(SIZE, "uint8")))]
            for _ in range(8):
                links.append(ml.dtr.array(copy, links[-1]))
            assert all(has_pattern(link.get()) for link in reversed(links))
        return step.report()

    report = box.worker()(chain)
    assert report.recomputations and report.peak_bytes <= 4 * SIZE


def test_a_view_of_a_cupy_array_keeps_it_on_the_device(box):
    def crowd():
        scheduler = ml.lms.lms_scheduler("gpu0", gpu_memory_size=3 * SIZE)
        first = scheduler.put(pattern(SIZE))
        view = first.get(writable=True)[:][:]
        others = [scheduler.put(pattern(SIZE)) for _ in range(4)]
        assert first.resident
        fill(view, seed=1)
        del view
        others += [scheduler.put(pattern(SIZE)) for _ in range(4)]
        return not first.resident and has_pattern(first.get(), 1)

    assert box.worker()(crowd)


def copying_step(layers, copy=lambda x: x.clone()):
    """Gives how many layers found their saved tensor intact."""
    import torch

    intact = []

    class Layer(torch.autograd.Function):
        @staticmethod
        def forward(context, loss, activation):
            context.save_for_backward(activation)
            return loss.clone()

        @staticmethod
        def backward(context, gradient):
            intact.append(has_pattern(context.saved_tensors[0].cpu().numpy()))
            return gradient, None

    loss, x = torch.ones(1, requires_grad=True), held("input")
    for _ in range(layers):
        x = copy(x)
        loss = Layer.apply(loss, x)
    del x
    loss.backward()
    return sum(intact)


def upload(size):
    import torch

    hold("input", torch.from_numpy(pattern(size).copy()).cuda())
    torch.cuda.reset_peak_memory_stats()
    return torch.cuda.memory_allocated()


@pytest.mark.torch_cuda
@pytest.mark.parametrize("way", ["dtr", "lms"])
def test_tensors_keep_to_a_budget_by_pytorchs_own_count(box, way):
    def train():
        import torch

        before, limit = upload(8 * MiB), 64 * MiB
        context = ml.dtr.budget(limit, swap=False)
        context = ml.lms.lms_scheduler("cuda:0", True, limit) if way == "lms" else context
        for _ in range(2):
            with context:
                assert copying_step(16) == 16
        fingerprint = 16 << 10  # It is on the GPU for a moment, like a kernel's workspace.
        assert torch.cuda.max_memory_allocated() - before <= limit + fingerprint
        return context.report()

    report = box.worker()(train)
    assert report.recomputations if way == "dtr" else report.prefetches
    wait_until(lambda: not box.used("pinned_host"))


@pytest.mark.torch_cuda
def test_with_no_threshold_it_evicts_when_the_gpu_is_full(box):
    def train():
        import torch

        upload(16 * MiB)
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(160 * MiB / total)
        with pytest.raises(torch.OutOfMemoryError):
            copying_step(14)
        ml.dtr.enable()
        return copying_step(14)

    assert box.worker(fresh=True)(train) == 14


@pytest.mark.torch_cuda
def test_on_memleases_own_allocator_a_step_keeps_to_the_quota(box):
    def train():
        import torch

        ml.torch.install()
        hold("input", torch.from_numpy(pattern(8 * MiB).copy()).cuda())
        with pytest.raises((RuntimeError, MemoryError), match="quota"):
            copying_step(20)
        found, scheduler = [], ml.lms.lms_scheduler("cuda:0", True, "64MiB")
        for context in ml.dtr.budget("64MiB", swap=False), scheduler, scheduler:
            with context:
                found.append(copying_step(20))
        ml.dtr.enable()
        return [*found, copying_step(20)]

    assert box.worker(fresh=True, quota=128 * MiB)(train) == [20] * 4


@pytest.mark.torch_cuda
def test_a_tensor_that_is_written_through_its_address_is_swapped_unless_it_was_exported(box):
    def train(is_exported):
        import torch
        from cuda.bindings import driver

        def address(tensor):
            if is_exported:
                return tensor.__cuda_array_interface__["data"][0]
            return torch._C.TensorBase.data_ptr(tensor)  # As C++ takes it.

        upload(size := 8 * MiB)
        blank = torch.zeros(size, dtype=torch.uint8).cuda()

        def copy(source):
            target = blank.clone()
            assert driver.cuMemcpyDtoD(address(target), address(source), size) == (0,)
            return target

        with ml.dtr.budget("64MiB") as step:
            return copying_step(16, copy), step.report()

    intact, report = (worker := box.worker())(train, False)
    assert intact == 16 and report.swap_outs and not report.recomputations
    with pytest.raises(ml.OutOfMemoryError, match="the step used 128 MiB"):
        worker(train, True)


@pytest.mark.torch_cuda
def test_auto_takes_what_the_quota_has_free(box):
    def train():
        ml.torch.install()
        upload(8 * MiB)
        step, limits = ml.dtr.budget("auto", swap=False), []
        for _ in range(2):
            with step:
                assert copying_step(20) == 20
            limits.append(step.report().limit_bytes)
            hold("other", ml.alloc(32 * MiB, "gpu0"))
        return limits

    limits = box.worker(fresh=True, quota="gpu=104MiB,cpu=32MiB")(train)
    assert limits == [(104 - held) * MiB * 7 // 8 for held in (8, 40)]


@pytest.mark.real_gpu
@pytest.mark.torch_cuda
def test_a_change_that_nothing_sees_is_caught_by_a_fingerprint(box):
    def train():
        import torch
        from cuda.bindings import driver

        from training.steps import mlp

        model, x = mlp().cuda(), torch.randn(1 << 16, 32, device="cuda")
        addresses = [layer.bias.data_ptr() for layer in model[::2]]
        model(x).sum().backward()  # cuBLAS makes its workspaces.
        with ml.dtr.budget(12 * x.nbytes, swap=False):
            loss = model(x).square().mean()
            for address in addresses:
                assert driver.cuMemsetD32(address, 0, 1) == (0,)
            with pytest.raises(ml.dtr.RecomputeError):
                loss.backward()

    box.worker()(train)


@pytest.mark.real_gpu
@pytest.mark.torch_cuda
@pytest.mark.parametrize("way", ["dtr", "lms"])
def test_kernels_give_the_same_bits(box, way):
    def train():
        import torch

        from training.steps import backward, check, convnet

        def step(model, _):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(torch.randn(32, 3, 64, 64, device="cuda")).float().square().mean()
            return backward(loss), torch.cuda.get_rng_state()

        def scheduler(size):
            return ml.lms.lms_scheduler("cuda:0", True, size)

        torch.backends.cudnn.deterministic = True
        check(convnet().cuda(), step, scheduler if way == "lms" else ml.dtr.budget, 0.6, steps=2)

    box.worker()(train)
