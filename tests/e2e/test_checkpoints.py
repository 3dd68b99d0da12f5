"""`CheckpointWriter` and `CheckpointReader`. Each daemon stands for a node."""

import contextlib
import json
import os
import random
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import memlease as ml
from harness import TIMEOUT, MiB, scratch_directory, wait_until
from harness.checkpoints import KILLED, MOMENTS, die, die_at, run_job
from harness.daemon import Daemon
from harness.worker import Worker

pytestmark = pytest.mark.pytorch

TESTS = Path(__file__).parents[1]
EXAMPLE = TESTS.parent / "examples/resume_training.py"


@pytest.fixture(scope="module")
def launcher(pool):
    yield (worker := Worker(pool.env))
    worker.kill()


@pytest.fixture(scope="module")
def daemons(pool):
    with contextlib.ExitStack() as stack:
        started = []
        for _ in range(3):
            folder = stack.enter_context(scratch_directory())
            started.append(Daemon(folder, pool.env, cpu_capacity=128 * MiB, gpu_capacity=0))
            stack.callback(started[-1].stop, signal.SIGKILL)
        yield started


@pytest.fixture
def nodes(daemons):
    """Three empty daemons. Deleting their names must free all of their memory."""
    yield daemons
    for daemon in daemons:
        with ml.Client(daemon.address) as client:
            for buffer in client.list_buffers():
                client.delete(buffer.name)
    wait_until(lambda: not any(each.used("cpu0") for each in daemons), "the memory to come back")


def copiers(folder):
    """The processes that this test's ranks have started to write their folder."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_copier = "memlease._internal.checkpoints.copier" in process.cmdline()
            if is_copier and process.environ().get("TEST_FOLDER") == str(folder):
                found.append(process)
    return found


@pytest.fixture
def job(box, launcher):
    """Runs a function on one rank for each of the daemons, or on one rank alone."""

    def job(function, *nodes):
        addresses = [each.address for each in nodes or [box.daemon]]
        env = {"TEST_FOLDER": str(box.folder), "GLOO_SOCKET_IFNAME": "lo"}
        outcomes = launcher(run_job, function, addresses, env)
        return outcomes if nodes else outcomes[0]

    yield job
    wait_until(lambda: not copiers(box.folder), "the copiers to exit")


def state_at(step):
    """Every value depends on the step. With several ranks, two of the tensors are sharded."""
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.manual_seed(step)
    state = {"rows": torch.randn(601, 1024), "columns": torch.randn(5, 2).bfloat16()}
    if dist.is_initialized():
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for axis, key in enumerate(state):
            state[key] = distribute_tensor(state[key], mesh, [Shard(axis)], src_data_rank=None)
    same = {"a": torch.randn(300), "b": torch.randn(4, 3).t(), "c": torch.tensor(step)}
    return state | {"replicated": same, "step": step, "notes": {"text": f"step {step}"}}


def contents(value):
    import torch

    if isinstance(value, dict):
        return {key: contents(each) for key, each in value.items()}
    if not isinstance(value, torch.Tensor):
        return value
    value = value.to_local() if hasattr(value, "to_local") else value
    flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach().cpu()).reshape(-1)
    return value.dtype, value.shape, flat.numel() and flat.view(torch.uint8).numpy().tobytes()


def save(*steps, name="job", **options):
    import torch.distributed.checkpoint as dcp

    for step in steps:
        writer = ml.torch.CheckpointWriter(name, **options)
        dcp.save(state_at(step), storage_writer=writer)
    return writer


def load(name="job", reader=None, **options):
    """Gives the step, after checking that everything was loaded from that one step."""
    import torch.distributed.checkpoint as dcp

    state = state_at(0)
    dcp.load(state, storage_reader=reader or ml.torch.CheckpointReader(name, **options))
    assert contents(state) == contents(state_at(state["step"]))
    return state["step"]


def load_without_memlease(path):
    import torch.distributed.checkpoint as dcp

    return load(reader=dcp.FileSystemReader(path))


def failure_of(function, kind):
    """Gives the message of the error that PyTorch's exception holds."""
    from torch.distributed.checkpoint import CheckpointException

    with pytest.raises(CheckpointException) as caught:
        function()
    errors = [error for error, _ in caught.value.failures.values()]
    assert all(isinstance(each, kind) for each in errors), caught.value
    return str(errors[0])


def shards_on(node):
    """Each as the number of its save and its rank. The node is a daemon or its address."""
    with ml.Client(getattr(node, "address", node)) as client:
        found = (
            re.fullmatch(r"(?:job|example)/(\d+)-[^/]*/(\d+)", b.name)
            for b in client.list_buffers()
        )
        return [(int(each[1]), int(each[2])) for each in found if each]


def numbers_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("*ranks"))


def test_a_rank_that_finishes_at_once_does_not_fail_the_others(job, nodes):
    for _ in range(10):
        assert job(lambda rank: rank, *nodes) == [0, 1, 2]


# In memory


@pytest.mark.parametrize("function", ["save", "async_save"])
def test_another_process_loads_every_kind_of_value_as_it_was_at_the_call(job, function):
    def make(seed):
        import torch

        torch.manual_seed(seed)
        base, wave = torch.randn(64, 64), torch.randn(3, dtype=torch.complex64)
        kinds = torch.bool, torch.int64, torch.bfloat16, torch.float8_e4m3fn
        return {
            "dtypes": {str(kind): (base * 9).relu().to(kind) for kind in kinds},
            "views": {"all": base, "tied": base, "row": base[3], "gaps": base[::2, 1]},
            "odd": {"empty": base[:0], "scalar": base.sum(), "conjugate": wave.conj()},
            "layout": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
            "parameter": torch.nn.Parameter(torch.randn(7)),
            "keys": {"é/\n": seed, "bytes of the metadata": [seed, None]},
        }

    def first(_):
        import torch.distributed.checkpoint as dcp

        state = make(1)
        result = getattr(dcp, function)(state, storage_writer=ml.torch.CheckpointWriter("job"))
        state["views"]["all"].zero_()
        state["keys"]["bytes of the metadata"].clear()
        if function == "async_save":
            result.result()
        die()

    def second(_):
        import torch.distributed.checkpoint as dcp

        dcp.load(state := make(2), storage_reader=ml.torch.CheckpointReader("job"))
        assert contents(state) == contents(make(1))

    assert job(first) == KILLED
    assert job(second) is None


@pytest.mark.parametrize("keep", [1, 2, 3])
def test_each_node_keeps_the_newest_saves_and_release_frees_them(job, nodes, keep):
    nodes = nodes[:2]
    assert job(lambda _: save(1, 2, 3, 4, 5, keep=keep) and load(), *nodes) == [5, 5]
    for rank, node in enumerate(nodes):
        assert shards_on(node) == [(number, rank) for number in range(6 - keep, 6)]
    assert job(lambda _: ml.torch.CheckpointWriter("job").release(), *nodes) == [None, None]
    wait_until(lambda: not any(node.used("cpu0") for node in nodes))


def test_a_later_run_without_the_folder_is_newer_than_the_folders_saves(box, job):
    def work(_):
        save(1, 2, 3, folder=folder).release()
        save(7)
        return load(reader=ml.torch.CheckpointReader("job", folder=folder))

    folder = box.folder / "saves"
    assert job(work) == 7


def test_a_save_is_newer_than_one_from_a_clock_that_was_ahead(box, job):
    def work(_):
        save(1, folder=folder).release()
        (saved,) = folder.iterdir()
        saved.rename(folder / re.sub(r"-\d{8}T", "-29990101T", saved.name))
        save(2, folder=folder).release()
        return load(reader=ml.torch.CheckpointReader("job", folder=folder))

    folder = box.folder / "saves"
    assert job(work) == 2


def test_a_warm_save_takes_no_new_memory(box, job):
    def work(_):
        import gc

        import torch.distributed.checkpoint as dcp

        def is_idle():
            gc.collect()
            return not ml.stats()["leases"][0]["liveBytes"]

        def memory():
            wait_until(is_idle)
            device = ml.stats()["devices"][0]
            return device["usedBytes"] + device["cachedBytes"], device["cachedBytes"]

        writer, sizes = ml.torch.CheckpointWriter("job"), []
        for step in range(1, 6):
            dcp.async_save(state_at(step), storage_writer=writer).result()
            sizes.append(memory())
        assert sizes[1:] == [(sizes[1][0], 0)] * 4
        return load()

    assert job(work, box.serve(gpu_capacity=0)) == [5]


def test_with_no_save_exists_is_false_and_load_says_so(box, job):
    def work(_):
        save(1, name="job/other")
        reader = ml.torch.CheckpointReader("job", folder=folder / "missing")
        assert not reader.exists()
        assert "exists()" in failure_of(lambda: load(reader=reader), ml.NotFoundError)
        save(2)
        return reader.exists() and load(reader=reader)

    folder = box.folder
    assert job(work, box.daemon, box.daemon) == [2, 2]


def test_a_restart_may_have_other_ranks_on_other_nodes(job, nodes):
    a, b, new = nodes
    assert job(lambda _: save(1, 2) and None, a, a, b) == [None] * 3
    for places in (a, a, b), (b, a), (new, b, new, a):
        assert job(lambda _: load(), *places) == [2] * len(places)
    assert job(lambda _: save(3, 4) and load(), b, a) == [4, 4]
    assert (shards_on(a), shards_on(b)) == ([(3, 1), (4, 1)], [(3, 0), (4, 0)])


def test_a_lost_node_is_an_error_and_not_a_fresh_start(job, nodes):
    def work(_):
        with pytest.raises(ml.DataLossError, match=r"lacks the shards of ranks \[1\]"):
            ml.torch.CheckpointReader("job").exists()
        return "another name" in failure_of(load, ml.DataLossError)

    a, b, new = nodes
    job(lambda _: save(1, 2) and None, a, b)
    assert job(work, a, new) == [True, True]
    assert job(lambda _: load(), a, b) == [2, 2]


@pytest.mark.parametrize("keep", [1, 2])
def test_after_each_kill_every_rank_loads_the_same_recent_save(box, job, nodes, keep):
    def work(rank):
        step = load()
        (folder / f"loaded {rank}").write_text(str(step))
        if rank == victim:
            die_at(moment, occasion)
        while True:
            save(step := step + 1, keep=keep)
            (folder / f"saved {rank}").write_text(str(step))

    folder, a, b, chance = box.folder, *nodes[:2], random.Random(keep)
    job(lambda _: save(1) and None, a, a, b)
    saved = 1
    for moment in MOMENTS[:4] + MOMENTS[1:3]:  # noqa: B007
        victim, occasion = chance.randrange(3), chance.randint(1, 3)
        assert job(work, a, a, b)[victim] == KILLED
        (step,) = {int((folder / f"loaded {rank}").read_text()) for rank in range(3)}
        assert saved <= step <= saved + 1
        saved = max(step, *(int(each.read_text()) for each in folder.glob("saved *")), 1)
    assert job(lambda _: save(98, 99, keep=keep) and load(), a, a, b) == [99] * 3
    assert len(shards_on(a) + shards_on(b)) == 3 * keep


def test_the_halves_of_two_interrupted_saves_do_not_make_a_whole(job, nodes):
    def interrupted(victim, other_node):
        def die_after_the_other():
            wait_until(lambda: (1, 1 - victim) in shards_on(other_node))
            die()

        def work(rank):
            if rank == victim:
                die_at("during the copy", 1, die_after_the_other)
            save(10 + victim)

        return work

    a, b, spare = nodes
    job(interrupted(1, a.address), a, spare)
    job(interrupted(0, b.address), spare, b)
    assert (shards_on(a), shards_on(b)) == ([(1, 0)], [(1, 1)])
    assert job(lambda _: ml.torch.CheckpointReader("job").exists(), a, b) == [False, False]


def test_a_save_that_does_not_fit_on_one_node_leaves_the_last_one(box, job, nodes):
    def work(rank):
        import torch
        import torch.distributed.checkpoint as dcp

        writer, state = save(1, 2), {f"of rank {rank}": torch.ones(4 * MiB)}
        failure_of(lambda: dcp.save(state, storage_writer=writer), ml.OutOfMemoryError)
        return load()

    nodes = nodes[0], box.serve(cpu_capacity=8 * MiB)
    assert job(work, *nodes) == [2, 2]
    assert [shards_on(node) for node in nodes] == [[(2, 0)], [(2, 1)]]


def test_saves_survive_swapping_and_a_restart_of_the_daemon(box, job):
    daemon = box.serve(cpu_capacity=6 * MiB)  # One save takes 4 MiB.
    assert job(lambda _: save(1, 2, 3) and None) is None
    daemon.restart(signal.SIGTERM)
    assert job(lambda _: load()) == 3


def test_only_the_ranks_of_the_call_take_part(job, nodes):
    def work(rank):
        import torch
        import torch.distributed as dist
        import torch.distributed.checkpoint as dcp

        group = dist.new_group([1, 2])
        options = {"process_group": group} if rank else {"no_dist": True}
        name, state = f"job {bool(rank)}", {key: torch.tensor(rank > 0) for key in "ab"}
        dcp.save(state, storage_writer=ml.torch.CheckpointWriter(name), **options)
        state, reader = {key: ~each for key, each in state.items()}, ml.torch.CheckpointReader(name)
        assert reader.exists(**options)
        dcp.load(state, storage_reader=reader, **options)
        return [bool(each) for each in state.values()]

    a, b, _ = nodes
    assert job(work, a, a, b) == [[False, False], [True, True], [True, True]]


def test_cached_plans_and_a_users_own_planner_work(job, nodes):
    def work(_):
        import torch
        import torch.distributed.checkpoint as dcp

        class Doubling(dcp.DefaultLoadPlanner):
            def commit_tensor(self, item, tensor):
                tensor *= 2

        for step in 1, 2, 3:
            planner, writer = dcp.DefaultSavePlanner(enable_plan_caching=True), save(step + 10)
            dcp.save(state_at(step), storage_writer=writer, planner=planner)
            assert load() == step
        state = {"replicated": {"c": torch.tensor(0.5)}}
        dcp.load(state, storage_reader=ml.torch.CheckpointReader("job"), planner=Doubling())
        return state["replicated"]["c"].item()

    assert job(work, *nodes[:2]) == [6, 6]


def test_a_writer_that_is_pickled_keeps_its_daemon_and_tenant(job, nodes):
    def work(_):
        import pickle

        import torch.distributed.checkpoint as dcp

        client = ml.Client(other, tenant="team")
        writer = pickle.loads(pickle.dumps(ml.torch.CheckpointWriter("job", client=client)))
        dcp.save(state_at(1), storage_writer=writer)
        found = ml.torch.CheckpointReader("job").exists(), load(client=client)
        writer.release()
        return found

    other = nodes[0].address
    assert job(work) == (False, 1)


def test_bad_arguments_and_an_unknown_pytorch_change_nothing(job):
    def work(_):
        import torch
        import torch.distributed.checkpoint as dcp

        writer, make = save(1), ml.torch.CheckpointWriter
        bad = [{"keep": 0}, {"keep": 1.5}, {"folder": ""}, {"folder": "s3://bucket"}]
        for options in [*bad, {"name": ""}, {"name": "é" * 31}]:
            with pytest.raises(ValueError, match=next(iter(options))):
                make(**{"name": "job", **options})
        with pytest.raises(ValueError, match="leave out checkpoint_id"):
            dcp.save({"a": 1}, storage_writer=writer, checkpoint_id="step 2")
        with pytest.raises(ValueError, match="use_collectives"):
            dcp.save({"a": 1}, storage_writer=writer, use_collectives=False)
        known, torch.__version__ = torch.__version__, "2.99.0"
        for kind in make, ml.torch.CheckpointReader:
            with pytest.raises(ml.Error, match=r"this is 2\.99\.0"):
                kind("job")
        torch.__version__ = known
        return load(), len(ml.list_buffers())

    assert job(work) == (1, 1)


# With a folder


def test_a_job_that_is_killed_at_once_still_reaches_the_folder(box, job, nodes):
    def work(rank):
        import torch.distributed as dist

        if rank == 1:  # It never gets to tell its copier of this save.
            die_at("after the copy", 5, lambda: dist.barrier(group) or die())
        group = dist.new_group()
        save(1, 2, 3, 4, folder=folder, keep=3)
        assert any(folder.glob(f"job-*/__{rank}_0.distcp"))  # It has waited.
        if rank == 0:
            die_at("after the copy", 1, lambda: dist.barrier(group) or die())
        save(5, folder=folder, keep=3)

    folder, a, b, new = box.folder / "saves", box.serve(), *nodes[:2]
    (folder / "other").mkdir(parents=True)
    assert job(work, a, b) == [KILLED, KILLED]
    wait_until(lambda: not copiers(box.folder))
    assert numbers_in(folder) == [3, 4, 5] and (folder / "other").exists()
    for step, path in enumerate(sorted(folder.glob("job-*")), 3):
        assert sorted(os.listdir(path)) == [".metadata", "__0_0.distcp", "__1_0.distcp"]
        assert job(lambda _, path=path: load_without_memlease(path)) == step

    a.stop(signal.SIGKILL)
    (path / ".metadata").unlink()  # As if node b had not been able to write its shard yet.
    (path / "__1_0.distcp").unlink()
    assert job(lambda _: load(folder=folder), new, b) == [5, 5]
    assert job(lambda _: load(folder=folder), new, new, new) == [4, 4, 4]

    damaged = next(folder.glob("job-*4-*/__1_0.distcp"))
    os.truncate(damaged, 1000)
    (message,) = job(lambda _: failure_of(lambda: load(folder=folder), ml.DataLossError), new)
    assert "is damaged" in message


def test_a_full_disk_is_reported_and_loses_nothing_and_so_does_a_killed_copier(box, job, need):
    def work(_):
        save(1, folder=folder).wait()
        (folder / "filler").write_bytes(bytes(5 * MiB))
        with pytest.raises(ml.Error, match=r"saved in memory, but .* No space left"):
            save(2, folder=folder).wait()
        for step in 3, 4:
            assert "No space" in failure_of(lambda step=step: save(step, folder=folder), ml.Error)
        assert load(folder=folder) == 4 and not list(folder.glob("*/*.tmp"))
        assert load_without_memlease(min(folder.glob("job-*"))) == 1

        (folder / "filler").unlink()
        (copier,) = copiers(folder.parent)
        copier.kill()
        save(5, folder=folder).release()
        return numbers_in(folder), len(ml.list_buffers()), load(folder=folder)

    def on_a_small_disk(rank):
        import ctypes

        assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", folder], check=True)
        return work(rank)

    need("root", os.geteuid() == 0)
    (folder := box.folder / "saves").mkdir()
    assert job(on_a_small_disk) == ([4, 5], 0, 5)


def test_a_folder_that_the_ranks_do_not_share_is_refused(box, job):
    def work(rank):
        return failure_of(lambda: save(1, folder=folder / f"of {rank}"), ValueError)

    folder = box.folder
    assert all("the nodes share" in each for each in job(work, box.daemon, box.daemon))
    assert shards_on(box.daemon) == []


def test_a_program_that_ends_waits_for_the_folder(box):
    script = (
        "import sys, memlease as ml, memlease.torch\n"
        "assert 'torch.distributed.checkpoint' not in sys.modules  # Only its users pay for it.\n"
        "import torch.distributed.checkpoint as dcp\n"
        "writer = ml.torch.CheckpointWriter('job', folder=sys.argv[1])\n"
        "dcp.save({'step': 1}, storage_writer=writer)"
    )
    subprocess.run([sys.executable, "-c", script, box.folder], env=box.env(), check=True)
    assert len(list(box.folder.glob("job-*/.metadata"))) == 1


# Under torchrun

# It runs the example, and the rank that the plan names for this attempt dies.
DYING = """
import json, os, runpy, signal, sys
from pathlib import Path
from harness.checkpoints import die, die_at

plan, deaths = json.loads(os.environ["PLAN"]), Path("deaths")
attempt, is_doomed_node = len(deaths.read_text()), "DAEMON_PIDS" in os.environ

def death():
    deaths.write_text("x" * (attempt + 1))
    if is_doomed_node and attempt == len(plan) - 1:
        for pid in os.environ["DAEMON_PIDS"].split():
            os.kill(int(pid), signal.SIGKILL)
    die()

if attempt < len(plan) and plan[attempt][0] == int(os.environ["RANK"]):
    die_at(*plan[attempt][1:], death)
if is_doomed_node and attempt == len(plan):
    os.environ["MEMLEASE_ADDRESS"] = os.environ["SPARE_ADDRESS"]
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("kind", "count", "moments"),
    [
        ("ddp", 1, ["after the copy"]),
        ("fsdp", 1, ["while deleting"]),
        ("ddp", 2, ["during the copy"]),
        ("fsdp", 2, ["in a step", "before the copy"]),
    ],
)
def test_a_job_that_torchrun_restarts_ends_as_an_undisturbed_one(
    box, job, nodes, hosts, stack, kind, count, moments
):
    def undisturbed(_):
        import io

        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(EXAMPLE))["train"](kind)
        return printed.getvalue()

    daemons = nodes[:count]
    expected = job(undisturbed, daemons[0], daemons[0])[0].splitlines()[-1]
    assert "checksum" in expected

    chance, arguments, extra = random.Random(f"{kind} {count}"), [kind], [{}, {}]
    plan = [[chance.randrange(2), moment, chance.randint(5, 8)] for moment in moments]
    if (kind, count) == ("fsdp", 2):  # At the last death, the second node loses its memory too.
        daemons[1] = box.serve()
        pids, plan[-1][0] = f"{daemons[1].process.pid} {daemons[1].pid}", 1
        extra[1] = {"DAEMON_PIDS": pids, "SPARE_ADDRESS": str(nodes[1].address)}
        arguments.append(box.folder / "saves")
    (box.folder / "dying.py").write_text(DYING)
    (box.folder / "deaths").touch()

    agents, log = [], stack.enter_context((box.folder / "log").open("a"))
    for node, daemon in enumerate(daemons):
        options = f"--nnodes={count} --nproc-per-node={2 // count} --max-restarts={len(plan)}"
        options += f" --rdzv-backend=c10d --rdzv-endpoint=192.0.2.1 --rdzv-conf=is_host={node == 0}"
        options += f" --rdzv-id=job --local-addr=192.0.2.{node + 1}"
        env = box.env(MEMLEASE_ADDRESS=str(daemon.address), PLAN=json.dumps(plan), **extra[node])
        env |= {"GLOO_SOCKET_IFNAME": "cable", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        env |= {
            "PYTHONPATH": f"{TESTS}:{env.get('PYTHONPATH', '')}",
            "TEST_FOLDER": str(box.folder),
        }
        env |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        command = [*hosts[node], sys.executable, "-m", "torch.distributed.run", *options.split()]
        command += ["dying.py", EXAMPLE, *arguments]
        agents.append(subprocess.Popen(command, cwd=box.folder, env=env, stdout=log, stderr=log))
        stack.callback(agents[-1].wait)
        stack.callback(agents[-1].terminate)
    statuses = [agent.wait(10 * TIMEOUT) for agent in agents]
    printed = (box.folder / "log").read_text()
    assert statuses == [0] * count, printed

    starts = [int(step) for step in re.findall(r"starting at step (\d+)", printed)]
    assert len(starts) == len(plan) + 1 and starts == sorted(set(starts)), printed
    assert expected in printed
    assert not any(map(shards_on, nodes))
    if arguments[1:]:
        assert numbers_in(arguments[1]) == [19, 20]


# On a GPU


@pytest.mark.torch_cuda
@pytest.mark.parametrize("function", ["save", "async_save"])
def test_cuda_tensors_are_saved_to_the_host_and_loaded_again(box, function):
    def work():
        import torch
        import torch.distributed.checkpoint as dcp

        torch.manual_seed(0)
        values = {"large": torch.randn(MiB), "half": torch.randn(3, 5).bfloat16()}
        state = {key: each.cuda() for key, each in values.items()}
        result = getattr(dcp, function)(state, storage_writer=ml.torch.CheckpointWriter("job"))
        for key, each in state.items():
            each.copy_(torch.zeros_like(values[key]))
        if function == "async_save":
            result.result()
        dcp.load(state, storage_reader=ml.torch.CheckpointReader("job"))
        assert contents(state) == contents(values) and state["half"].is_cuda
        return [each.device for each in ml.list_buffers()]

    assert box.worker()(work) == ["cpu"]


@pytest.mark.real_gpu
@pytest.mark.parametrize("function", ["save", "async_save"])
def test_training_on_a_gpu_resumes_after_a_kill_with_the_same_weights(box, function):
    def train(last, writes):
        import torch
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.Linear(2048, 512)).cuda()
        optimizer, reader = torch.optim.AdamW(model.parameters()), ml.torch.CheckpointReader("job")

        def state_at(step):
            weights, moments = get_state_dict(model, optimizer)
            return {"model": weights, "optim": moments, "step": step}

        first, saving = 0, None
        if reader.exists():
            dcp.load(state := state_at(0), storage_reader=reader)
            loaded = {"model_state_dict": state["model"], "optim_state_dict": state["optim"]}
            set_state_dict(model, optimizer, **loaded)
            first = state["step"]
        for step in range(first, last):
            torch.manual_seed(step)
            model(torch.randn(64, 512).cuda()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step + 1 == writes:  # The kernels of this step may still be queued.
                writer = ml.torch.CheckpointWriter("job")
                saving = getattr(dcp, function)(state_at(step + 1), storage_writer=writer)
        if saving and function == "async_save":
            saving.result()
        return first, {
            key: each.cpu().numpy().tobytes() for key, each in model.state_dict().items()
        }

    doomed, later = box.worker(fresh=True), box.worker()
    _, expected = doomed(train, 6, 3)
    doomed.kill()
    assert later(train, 6, None) == (3, expected)
