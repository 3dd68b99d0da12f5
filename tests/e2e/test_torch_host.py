"""PyTorch's host tensors on the `cpu` heap, and quotas that name the host."""

import copy
import ctypes
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import memlease as ml
from harness import MiB, hazards
from harness.inside import drop, held, hold, in_child
from harness.tensors import empty, filled, has_pattern

pytestmark = pytest.mark.pytorch

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def tensor(size):
    return empty(size, "cpu")


def allocated():
    return ml.device.get_allocated_memory("cpu")


@pytest.fixture
def served(box):
    """The hook cannot be undone, so each is a new process."""

    def start(**options):
        worker = box.worker(fresh=True, **options)
        worker(lambda: hold("older", tensor(MiB)) or ml.torch.install("cpu"))
        return worker

    return start


def test_every_way_to_make_a_tensor_is_counted_profiled_and_warm(box, served, transport):
    def make(path):
        import torch

        ways = {
            "empty": lambda: tensor(MiB),
            "storage": lambda: torch.UntypedStorage(MiB),
            "operator": lambda: held("older") + 1,
            "deepcopy": lambda: copy.deepcopy(held("older")),
            "pickle": lambda: pickle.loads(pickle.dumps(held("older"))),
            "resize": lambda: tensor(0).resize_(MiB),
        }
        with ml.profile() as profile:
            for name, way in ways.items():
                before = allocated()
                with profile.scope(name):
                    hold(name, way())
                assert allocated() - before == MiB, name
        assert f'"operator","{MiB}","cpu"' in profile.write_csv(path).read_text()
        drop("older", "empty")
        return allocated()

    worker = served()
    assert worker(make, box.folder / "memory.csv") == 5 * MiB
    assert box.daemon.lease_of(worker.pid)["liveBytes"] == 5 * MiB
    before = box.daemon.stats()["requestCount"]
    assert worker(lambda: {tensor(size).data_ptr() % 64 for size in range(1, MiB, 999)}) == {0}
    assert box.daemon.stats()["requestCount"] == before


def test_a_quota_holds_and_idle_memory_is_reused_or_goes_to_a_neighbour(box, served):
    def fail():
        kept = [tensor(4 * MiB) for _ in range(14)][::2]  # It leaves holes.
        hold("large", filled(28 * MiB, device="cpu"))
        for size in 16 * MiB, 2**62:
            with pytest.raises(RuntimeError, match=r"can't allocate memory.*on cpu0 \(quota\)"):
                tensor(size)
        return len(kept) and has_pattern(held("large"))

    worker = served(quota="cpu=64MiB")
    assert worker(fail)
    assert box.worker()(lambda: ml.alloc(96 * MiB, "cpu").size)
    assert worker(lambda: has_pattern(held("large")))


def test_large_tensors_may_have_huge_pages(served, need):
    def flags():
        hold("large", tensor(32 * MiB))
        middle, inside = held("large").data_ptr() + 16 * MiB, False
        for line in Path("/proc/self/smaps").read_text().splitlines():
            if not line[0].isupper():
                start, end = (int(each, 16) for each in line.split()[0].split("-"))
                inside = start <= middle < end
            elif inside and line.startswith("VmFlags"):
                return line.split()
        return []

    need("transparent huge pages", Path("/sys/kernel/mm/transparent_hugepage").exists())
    assert "hg" in served()(flags)


def test_pytorchs_own_huge_page_setting_gets_its_alignment(served):
    worker = served(env={"THP_MEM_ALLOC_ENABLE": "1"})
    assert worker(lambda: hold("odd", tensor(64)) or tensor(4 * MiB).data_ptr() % 4096) == 0


def test_a_model_built_in_a_region_sleeps(box, served):
    def build():
        import torch

        with ml.region("model", "cpu") as region:
            hold("model", torch.nn.Linear(2048, 1024))
        hold("inputs", torch.ones(2048))
        hold("outputs", held("model")(held("inputs")).detach())
        region.sleep()
        return held("inputs").sum().item()

    worker = served()
    assert worker(build) == 2048 and box.used("cpu") < 4 * MiB
    worker(lambda: ml.region("model").wake())
    assert worker(lambda: held("model")(held("inputs")).equal(held("outputs")))


def test_threads_numpy_the_collector_and_pressure(box, served):
    def make(size):
        import torch

        if size % 3 == 0:
            return torch.from_numpy(np.empty(size, "u1"))
        if size % 3 == 1:  # This one is allocated with the GIL held, and the last without.
            return tensor(0).set_(torch.UntypedStorage(size))
        return tensor(size)

    worker, neighbour = served(), box.worker()
    worker(lambda: ml.numpy.install() and hold("something", tensor(1)))
    worker.start(lambda: hazards.churn(make, lambda each: each.data_ptr()))
    hazards.press(neighbour, "cpu", until=worker)
    assert worker.result() > 0


THREAD = """
#include <pthread.h>
#include <cstddef>
namespace c10 { void* alloc_cpu(std::size_t); }
static void* run(void* size) { return c10::alloc_cpu((std::size_t)size); }
extern "C" void* allocate_on_a_thread(std::size_t size) {
  pthread_t thread;
  void* result;
  pthread_create(&thread, nullptr, run, (void*)size);
  pthread_join(thread, &result);
  return result;
}
"""


def test_a_native_thread_is_charged_while_its_master_holds_the_gil(box, served):
    def allocate(library):
        import torch

        ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"), ctypes.RTLD_GLOBAL)
        hold("first", tensor(64))
        ctypes.PyDLL(library).allocate_on_a_thread(ctypes.c_size_t(40 * MiB))
        return allocated()

    library = str(box.folder / "thread.so")
    command = ["c++", "-xc++", "-", "-shared", "-fPIC", "-o", library]
    subprocess.run(command, input=THREAD, text=True, check=True)
    assert served()(allocate, library) == 40 * MiB + 64


def test_a_forked_child_has_a_copy_and_a_lease_of_its_own(box, served):
    def child():
        assert has_pattern(held("tensor"))
        held("tensor").zero_()
        drop()
        mine = filled(8 * MiB, 1, "cpu")
        (lease,) = (each for each in ml.stats()["leases"] if each["pid"] == os.getpid())
        return has_pattern(mine, 1) and lease["liveBytes"] == 8 * MiB

    def fork():
        import torch

        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        hold("tensor", filled(MiB, device="cpu"))
        with hazards.in_background(lambda: tensor(3000)):
            return in_child(child)

    worker = served()
    assert worker(fork) == 0 and worker(lambda: has_pattern(held("tensor")))
    assert box.daemon.lease_of(worker.pid)["liveBytes"] == MiB


def test_growth_waits_out_a_restart_and_gives_up_on_a_daemon_that_is_gone(box, served):
    daemon = box.serve()
    worker = served(env={"MEMLEASE_TIMEOUT": "5"})
    worker(lambda: hold("before", filled(4 * MiB, device="cpu")))
    daemon.stop(signal.SIGKILL)
    worker.start(lambda: hold("during", tensor(16 * MiB)))
    daemon.start()
    worker.result()
    assert box.used("cpu") == worker(lambda: ml.device.get_reserved_memory("cpu")) >= 20 * MiB

    daemon.pause()
    with pytest.raises(RuntimeError, match="the daemon is silent"):
        worker(lambda: len(tensor(32 * MiB)))
    daemon.resume()
    worker(lambda: ml.release_all())
    box.wait_for_used(worker(lambda: ml.device.get_reserved_memory("cpu")), "cpu")

    daemon.stop(signal.SIGKILL)
    with pytest.raises(RuntimeError, match="has gone"):
        worker(lambda: len(tensor(32 * MiB)))
    assert worker(lambda: has_pattern(held("before")))


def test_training_in_a_budget_counts_each_tensor_once(box, served):
    def train():
        import torch

        def step():
            values = start = torch.linspace(0, 1, MiB, requires_grad=True)
            for _ in range(40):
                values = values.sin()
            values.sum().backward()
            return start.grad.sum().item()

        with pytest.raises(RuntimeError, match="quota"):
            step()
        sums, scheduler = set(), ml.lms.lms_scheduler("cpu", gpu_memory_size="80MiB")
        for context in ml.dtr.budget("80MiB", swap=False), scheduler, scheduler:
            with context:
                sums.add(step())
        return len(sums)

    daemon = box.serve()
    assert served(quota="cpu=110MiB")(train) == 1
    assert daemon.refusals() == 1  # That of the plain step.


def test_exit_with_live_tensors_and_a_handler_that_allocates(served):
    worker = served()
    worker(lambda: hazards.until_exit(tensor, threads=False))
    assert worker.exit() == 0


def test_install_names_the_devices_that_it_takes(box):
    with pytest.raises(ValueError, match="'cuda', which means every GPU, or 'cpu', not 'cuda:1'"):
        box.worker()(lambda: ml.torch.install("cuda:1"))


LOADER = """
import torch
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(64, 1000), torch.randn(64, 1))
model = torch.nn.Linear(1000, 1)
optimizer = torch.optim.AdamW(model.parameters())
for inputs, targets in torch.utils.data.DataLoader(data, 8, shuffle=True, num_workers=2):
    loss = (model(inputs) - targets).square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item().hex())
"""


def test_training_with_loader_processes_is_as_in_a_plain_run(box):
    (script := box.folder / "loader.py").write_text(LOADER)
    plain = subprocess.check_output([sys.executable, script], text=True)
    ours = box.cli("run", "--quota", "cpu=32MiB", "--", sys.executable, script)
    assert (ours.stdout, ours.returncode) == (plain, 0), ours.stderr


@pytest.mark.parametrize(
    ("quota", "env", "is_capped"),
    [("64MiB", NO_GPU, True), ("64MiB", {}, False), ("gpu=8MiB, cpu=64MiB", {}, True)],
    ids=["bare with no GPU", "bare with a GPU", "named"],
)
def test_pytorch_and_numpy_count_together_on_a_capped_host(box, quota, env, is_capped):
    program = "import numpy, torch; a = numpy.empty(40 << 20, 'u1'); torch.empty(10 << 20)"
    result = box.cli("run", "--quota", quota, "--", sys.executable, "-c", program, **env)
    assert result.returncode == is_capped
    assert ("40 MiB on cpu0 (quota)" in result.stderr) == is_capped
