"""For use inside a worker: jobs of forked ranks, and deaths at chosen moments of a save."""

import itertools
import multiprocessing
import os
import signal
import tempfile
import traceback
import warnings

import cloudpickle

import memlease as ml
from memlease._internal.buffers.packing import Part

KILLED = "killed"
MOMENTS = ["before the copy", "during the copy", "after the copy", "while deleting", "in a step"]


def run_job(function, addresses, env):
    """Runs `function(rank)` in a process for each daemon's address, and gives their outcomes.

    The ranks are forked, so that PyTorch is imported only once.
    """
    import torch._dynamo  # An optimizer imports it.
    import torch.distributed.fsdp  # noqa: F401

    assert ml.torch.CheckpointReader and ml.torch.CheckpointWriter
    context, ranks = multiprocessing.get_context("fork"), []
    with tempfile.TemporaryDirectory() as folder:
        for rank in range(len(addresses)):
            ours, theirs = context.Pipe(duplex=False)
            with theirs:
                arguments = function, rank, addresses, env, f"file://{folder}/store", theirs
                ranks.append((context.Process(target=_rank, args=arguments), ours))
                ranks[-1][0].start()
        try:
            return [_outcome(*each) for each in ranks]
        finally:
            for process, _ in ranks:
                process.kill()
                process.join()


def _rank(function, rank, addresses, env, store, pipe):
    import torch
    import torch.distributed as dist

    os.environ.update(env)
    warnings.filterwarnings("ignore", "torch.distributed is")
    torch.set_num_threads(1)
    ml.connect(addresses[rank])
    if len(addresses) > 1:
        dist.init_process_group("gloo", store, rank=rank, world_size=len(addresses))
    try:
        outcome = function(rank)
    except BaseException:
        pipe.send_bytes(cloudpickle.dumps(traceback.format_exc()))
        return  # Its exit frees the ranks that wait for it.
    pipe.send_bytes(cloudpickle.dumps(outcome))
    # It stays until the job is over. Gloo fails a rank whose peer exits while it still connects.
    multiprocessing.parent_process().join()


def _outcome(process, pipe):
    assert multiprocessing.connection.wait([pipe, process.sentinel], 90), "a rank hangs"
    try:
        return cloudpickle.loads(pipe.recv_bytes())
    except EOFError:
        process.join()
        assert process.exitcode == -signal.SIGKILL
        return KILLED


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_at(moment, occasion, death=die):
    """Makes this process die when it reaches one of `MOMENTS` for that many times."""
    import torch

    owner, name, is_after = {
        "before the copy": (ml.Client, "put", False),
        "during the copy": (Part, "copy_to", True),  # The buffer is not published yet.
        "after the copy": (ml.Client, "put", True),
        "while deleting": (ml.Client, "delete", True),
        "in a step": (torch.optim.AdamW, "zero_grad", False),
    }[moment]
    original, count = getattr(owner, name), itertools.count(1)

    def deadly(*arguments, **keywords):
        is_time = next(count) == occasion
        if is_time and not is_after:
            death()
        try:
            return original(*arguments, **keywords)
        finally:
            if is_time:
                death()

    setattr(owner, name, deadly)
