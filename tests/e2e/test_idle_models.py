"""Shared models that are swapped out while processes hold them, on the host."""

import signal
import sys

import cloudpickle
import numpy as np
import pytest

import memlease as ml
from harness import TIMEOUT, MiB, wait_until
from harness.inside import drop, held, hold, in_child

pytestmark = pytest.mark.pytorch

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import this file.

ROOM_FOR_TWO = "20MiB"  # A model takes a little more than 8 MiB.


def build(seed):
    import torch

    torch.manual_seed(seed)
    layers = [torch.nn.Linear(1024, 1024), torch.nn.LayerNorm(1024), torch.nn.Linear(1024, 1024)]
    return torch.nn.Sequential(torch.nn.Sequential(*layers)).eval()


def attach(seed, **options):
    hold(seed, ml.torch.shared_model(f"model {seed}", lambda: build(seed), **options))


def answer(model):
    import torch

    with torch.no_grad():
        return model(torch.linspace(0, 1, 1024)).numpy().tobytes()


def call(seed):
    return answer(held(seed)) == answer(build(seed))


def resident(client):
    return {int(each.name[-1]) for each in client.list_buffers() if each.state == "resident"}


def swap_out(seed):
    ml.open(f"model {seed}").swap_out()
    assert ml.open(f"model {seed}").state == "disk"


def test_six_models_are_served_from_room_for_two_and_each_is_written_once(box):
    daemon = box.serve(cpu_capacity=ROOM_FOR_TWO)
    workers, client = [box.worker(), box.worker()], box.client()
    for seed in range(6):
        for worker in workers:
            worker(attach, seed)
    recent, files = [4, 5], set()
    # A worker's successive calls to one model may be reported as one, so each goes to another.
    steps = np.random.default_rng(0).integers(1, 6, (20, 2)).cumsum(axis=0) % 6
    for turn, seed in enumerate(steps.ravel().tolist()):
        assert workers[turn % 2](call, seed)
        recent = [next(each for each in reversed(recent) if each != seed), seed]
        assert resident(client) == set(recent)
        files.update(daemon.swap_files())
    assert len(files) == 6


def test_threads_that_call_more_models_than_fit_all_get_their_answers(box):
    def serve():
        from concurrent.futures import ThreadPoolExecutor

        for seed in range(4):
            attach(seed)
        expected = {seed: answer(build(seed)) for seed in range(4)}
        sums = {seed: build(seed)[0][0].weight.double().sum().item() for seed in range(4)}

        def use(turn):
            model = held(seed := turn % 4)
            if turn % 3:
                return answer(model) == expected[seed]
            return model[0][0].weight.double().sum().item() == sums[seed]

        with ThreadPoolExecutor(4) as threads:
            return all(threads.map(use, range(120)))

    box.serve(cpu_capacity=ROOM_FOR_TWO)
    assert box.worker()(serve)


def test_every_use_of_a_swapped_out_model_sees_its_weights(box):
    def use_in_every_way():
        import copy
        import io
        import pickle

        import torch

        def saved(value):
            torch.save(value, file := io.BytesIO())
            return torch.load(io.BytesIO(file.getvalue()), weights_only=False)

        def trained(model):
            model[0][0](torch.ones(1024)).sum().backward()
            return model[0][0].weight.grad

        class Double(torch.autograd.Function):
            forward = staticmethod(lambda _, weight: 2 * weight)
            backward = staticmethod(lambda _, gradient: 2 * gradient)

        def through_a_custom_function(model):
            Double.apply(model[0][2].weight).sum().backward()
            return model[0][2].weight.grad

        uses = [
            lambda model: model[0][0](torch.ones(1024)),
            lambda model: model.state_dict()["0.0.weight"],
            lambda model: torch.cat([model[0][0].bias, model[0][2].bias]),
            lambda model: torch.asarray(model[0][0].bias, copy=True, requires_grad=False),
            lambda model: torch.from_numpy(model[0][0].weight.detach().numpy()),
            lambda model: copy.deepcopy(model)[0][2].weight,
            lambda model: pickle.loads(pickle.dumps(model))(torch.ones(1024)),
            lambda model: saved(model)[0][2].weight,
            trained,
            through_a_custom_function,
            lambda model: torch.jit.trace(model, torch.ones(1024))(torch.ones(1024)),
            lambda model: torch.jit.script(model)(torch.ones(1024)),
        ]
        attach(0)
        swap_out(0)
        for misuse in torch.utils.dlpack.to_dlpack, lambda w: setattr(torch.ones(1), "data", w):
            with pytest.raises((RuntimeError, BufferError)):
                misuse(held(0)[0][0].weight)
        for number, use in enumerate(uses):
            drop(0)
            attach(0)
            swap_out(0)
            weight = held(0)[0][0].weight
            assert (weight.shape, weight.dtype) == ((1024, 1024), torch.float32)
            assert isinstance(weight, torch.nn.Parameter)
            del weight
            assert ml.open("model 0").state == "disk"
            assert torch.equal(use(held(0)), use(build(0))), number
            assert {type(each) for each in held(0).parameters()} == {torch.nn.Parameter}
            assert not any(map(vars, held(0).parameters()))

    box.worker()(use_in_every_way)


def test_a_model_stays_while_anything_else_could_touch_its_weights(box):
    def keep_in_every_way():
        import torch

        keeps = [
            lambda model: model[0][0].weight[3],
            lambda model: model.state_dict(),
            lambda model: model[0][0].bias.detach().numpy(),
            lambda model: model(torch.ones(1024, requires_grad=True)),  # Its graph has them.
        ]
        attach(0)
        for keep in keeps:
            kept = keep(held(0))
            with pytest.raises(ml.InUseError):
                swap_out(0)
            del kept
            swap_out(0)
        optimizer = torch.optim.SGD(held(0).parameters(), lr=1)
        swap_out(0)  # A list of the parameters themselves is no obstacle.
        held(0)(torch.rand(1024)).sum().backward()
        optimizer.step()
        trained = answer(held(0))
        swap_out(0)
        assert answer(held(0)) == trained != answer(build(0))

        attach(1, swappable=False)
        with pytest.raises(ml.InUseError):
            swap_out(1)

        attach(2)
        compiled = torch.compile(held(2), backend="eager", fullgraph=True)
        assert answer(compiled) == answer(build(2))
        with pytest.raises(ml.InUseError):
            swap_out(2)

    box.worker(fresh=True)(keep_in_every_way)


def test_a_process_keeps_its_changes_to_more_models_than_fit(box):
    def change(model):
        model[0][0].weight.data[700] += 1
        model[0][2].bias.data[-1] = 5
        return model

    def serve():
        for seed in range(4):
            attach(seed)
            change(held(seed))
        ml.torch.sleep(held(3))
        return [answer(held(seed % 4)) == answer(change(build(seed % 4))) for seed in range(8)]

    box.serve(cpu_capacity=ROOM_FOR_TWO)
    assert box.worker(fresh=True)(serve) == [True] * 8
    assert box.worker()(lambda: attach(0) or call(0))


def test_a_saved_model_keeps_its_own_hooks_and_loads_without_memlease(box):
    def save():
        import io

        import torch

        attach(0)
        held(0).register_forward_hook(print)
        swap_out(0)
        torch.save(held(0), file := io.BytesIO())
        assert b"memlease" not in file.getvalue()
        model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        return list(model._forward_hooks.values()), answer(model[0]) == answer(build(0))

    assert box.worker()(save) == ([print], True)


def test_an_interrupted_call_a_lost_root_an_attribute_or_a_new_version_keeps_no_model(box):
    def swap_out_each():
        import types

        def interrupt(*_):
            raise KeyboardInterrupt

        attach(0)
        with held(0)[0][1].register_forward_hook(interrupt):
            try:
                answer(held(0))
            except KeyboardInterrupt:
                hold("holder", types.SimpleNamespace(weight=held(0)[0][0].weight))
        swap_out(0)

        attach(1)
        hold(1, held(1)[0][2])
        swap_out(1)
        assert answer(held(1)) == answer(build(1)[0][2])

        attach(2)
        ml.delete("model 2")
        for _ in range(2):
            ml.alloc(19 * MiB, "cpu").free()
            assert call(2)

    box.serve(cpu_capacity=ROOM_FOR_TWO)
    box.worker()(swap_out_each)


def test_a_forked_pool_and_its_parent_serve_more_models_than_fit(box):
    def serve():
        import multiprocessing

        import torch

        torch.set_num_threads(1)
        for seed in range(4):
            attach(seed)
        here, there = multiprocessing.Pipe()

        def work():
            for seed in iter(there.recv, None):
                there.send(call(seed))

        (child := multiprocessing.get_context("fork").Process(target=work)).start()
        for seed in 0, 1, 2, 3, 1, 0:
            here.send(seed)
            assert here.recv() and call(3 - seed)
        here.send(None)
        child.join()

    box.serve(cpu_capacity=ROOM_FOR_TWO)
    box.worker(fresh=True)(serve)


def test_sleep_keeps_the_addresses_and_a_wake_without_room_can_be_repeated(box):
    def sleep_and_wake():
        import torch

        attach(0)
        row = held(0)[0][0].weight[5]
        ml.torch.sleep(held(0))
        assert ml.open("model 0").state == "disk"
        block = ml.alloc(15 * MiB, "cpu")
        with pytest.raises(ml.OutOfMemoryError):
            ml.torch.wake(held(0))
        del block
        ml.torch.wake(held(0))
        assert torch.equal(row, build(0)[0][0].weight[5]) and call(0)
        with pytest.raises(ValueError, match="did not come from shared_model"):
            ml.torch.sleep(build(0))

    box.serve(cpu_capacity=ROOM_FOR_TWO)
    box.worker()(sleep_and_wake)


def test_touching_a_view_of_a_sleeping_model_names_it_before_the_process_dies(box, capfd):
    def prepare():
        attach(0)
        hold("row", held(0)[0][0].weight[5])
        ml.torch.sleep(held(0))
        ml.torch.wake(held(0))
        held("row").sum()
        ml.torch.sleep(held(0))

    worker = box.worker(prefix=["prlimit", "--core=0"])
    worker(prepare)
    worker.start(lambda: held("row").sum().item())
    assert worker.process.wait(TIMEOUT) == -signal.SIGSEGV
    assert capfd.readouterr().err.count("a view of the shared model 'model 0' was touched") == 1


def test_a_swapped_out_model_outlives_its_name_a_fork_and_a_restart_and_is_then_freed(box):
    daemon = box.serve()
    worker = box.worker()
    worker(attach, 0)
    worker(swap_out, 0)
    worker(lambda: ml.delete("model 0"))
    daemon.restart()
    bias = worker(lambda: build(0)[0][0].bias[7].item())
    assert worker(in_child, lambda: held(0)[0][0].bias[7].item() == bias) == 0
    assert worker(call, 0)
    worker(lambda: ml.torch.sleep(held(0)))
    worker(drop, 0)
    wait_until(lambda: not daemon.swap_files())
    box.wait_for_used(0)
