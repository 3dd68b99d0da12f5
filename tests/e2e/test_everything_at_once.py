"""Real workers under random calls, deaths and injected failures. Every byte read must be right."""

import contextlib
import resource

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import memlease as ml
from harness import MiB, wait_until
from harness.inside import drop, fill, has_pattern, held, hold, pattern
from memlease.v1.memory_pb2 import SetQuotaRequest

pytestmark = pytest.mark.operations

# Each driver call of a move, in the daemon and in the worker. On the host, what fails in their
# place is making or writing a large file.
IN_DAEMON = ["cuMemCreate", "cuMemAddressReserve", "cuMemMap", "cuMemSetAccess", "cuStreamCreate"]
IN_DAEMON += ["cuMemcpyAsync", "cuMemHostRegister", "cuMemExportToShareableHandle"]
IN_WORKER = ["cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess"]
FAULTS = [(name, True) for name in IN_DAEMON] + [(name, False) for name in IN_WORKER]

who = st.integers(0, 2)
name = st.sampled_from("abc")
size = st.sampled_from([100, 3 * MiB, 7 * MiB, 12 * MiB])
fault = st.none() | st.sampled_from(FAULTS)


@contextlib.contextmanager
def failing(box, worker, fault):
    """Whatever the call is, it may raise. What must not happen shows later, as a wrong byte."""
    pid = box.daemon.pid if fault and fault[1] else worker.pid
    if fault and box.device == "cpu":
        limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (MiB, limits[1]))
    elif fault:
        injected = box.gpus.fail(fault[0], 999, pid=pid)
    try:
        yield
    except (ml.OutOfMemoryError, ml.InUseError):
        pass
    except ml.Error:
        if not fault:
            raise
    finally:
        if fault and box.device == "cpu":
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
        elif fault:
            injected.cancel()


def load_region(device, size, seed):
    with ml.region("model", device):
        hold("model", (fill(ml.empty(size, "uint8", device), seed), seed))


def check_region():
    with ml.region("model").awake():
        assert has_pattern(*held("model"))


class Machine(RuleBasedStateMachine):
    def __init__(self, box):
        super().__init__()
        self.box, self.device = box, box.device
        self.workers = [box.worker() for _ in range(3)]
        self.has_region, self.has_block, self.views = set(), set(), {}
        self.buffers, self.seed, self.deaths = {}, 0, 0

    def next_seed(self):
        self.seed += 1
        return self.seed

    @rule(who=who, size=size, fault=fault)
    def allocate(self, who, size, fault):
        device, seed = self.device, self.next_seed()
        with failing(self.box, self.workers[who], fault):
            self.workers[who](
                lambda: hold("block", (fill(ml.empty(size, "u1", device), seed), seed))
            )
            self.has_block.add(who)

    @rule(who=who, name=name, size=size, fault=fault)
    def share(self, who, name, size, fault):
        device, seed = self.device, self.next_seed()
        with failing(self.box, self.workers[who], fault):
            self.workers[who](
                lambda: ml.put(name, pattern(size, seed), device=device, replace=True).size
            )
            self.buffers[name] = seed

    @rule(who=who, name=name, fault=fault)
    def view(self, who, name, fault):
        if name in self.buffers:
            with failing(self.box, self.workers[who], fault):
                self.workers[who](lambda: hold("view", ml.get(name)))
                self.views[who] = self.buffers[name]

    @rule(who=who)
    def let_go(self, who):
        self.workers[who](lambda: hold("view", None) or hold("block", None))
        self.views.pop(who, None)
        self.has_block.discard(who)

    @rule(who=who, name=name, verb=st.sampled_from(["swap_out", "swap_in"]), fault=fault)
    def swap(self, who, name, verb, fault):
        if name in self.buffers:
            with failing(self.box, self.workers[who], fault):
                self.workers[who](lambda: getattr(ml.open(name), verb)())

    @rule(who=who, size=size, verb=st.sampled_from(["sleep", "wake", "park", "use"]), fault=fault)
    def move_a_region(self, who, size, verb, fault):
        worker = self.workers[who]
        with failing(self.box, worker, fault):
            if who not in self.has_region:
                worker(load_region, self.device, size, self.next_seed())
                self.has_region.add(who)
            worker(check_region if verb == "use" else lambda: getattr(ml.region("model"), verb)())

    @rule(quota=st.sampled_from([None, None, 10 * MiB, 24 * MiB]))
    def set_quota(self, quota):
        usage = self.box.daemon.pool_stats(self.device)
        limit = {"unlimited": True} if quota is None else {"quota_bytes": quota}
        self.box.daemon.call("SetQuota", SetQuotaRequest(device=usage["uuid"] or "cpu0", **limit))

    @rule(who=who)
    def die(self, who):
        if not self.deaths:  # A new worker takes a second to start.
            self.deaths += 1
            self.workers[who].kill()
            self.workers[who] = self.box.worker()
            self.let_go(who)
            self.has_region.discard(who)

    @invariant()
    def the_totals_balance(self):
        stats, usage = self.box.daemon.stats(), self.box.daemon.pool_stats(self.device)
        assert usage["usedBytes"] + usage["cachedBytes"] <= usage["capacityBytes"]
        used = sum(each["usedBytes"] for each in stats["devices"])
        assert sum(each["usedBytes"] for each in stats["tenants"]) == used
        assert all(each["liveBytes"] <= each["reservedBytes"] for each in stats["leases"])

    def teardown(self):
        self.set_quota(None)
        for who, worker in enumerate(self.workers):
            assert who not in self.has_block or worker(lambda: has_pattern(*held("block")))
            if who in self.views:
                assert worker(lambda seed: has_pattern(held("view"), seed), self.views[who])
            self.let_go(who)
        for who in self.has_region:
            self.workers[who](lambda: ml.region("model").park())
        for who in self.has_region:
            self.workers[who](check_region)
        for name, seed in self.buffers.items():
            assert self.workers[0](lambda name, seed: has_pattern(ml.get(name), seed), name, seed)
        self.workers[0](drop)
        self.box.check_nothing_is_left()


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu0", marks=pytest.mark.standin)])
def test_random_histories(box, device):
    daemon = box.serve(
        {"MEMLEASE_CACHE_SECONDS": "0.2"},
        cpu_capacity="32MiB",
        gpu_capacity="32MiB",
        pinned_capacity="16MiB",
    )
    before = box.gpus.used_bytes(0)
    plan = settings(
        max_examples=6,
        stateful_step_count=80,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(box), settings=plan)
    wait_until(lambda: not daemon.swap_files())
    assert device == "cpu" or wait_until(lambda: box.gpus.used_bytes(0) <= before)


@pytest.mark.standin
@pytest.mark.parametrize("pinned", ["64MiB", 0], ids=["pinned", "disk"])
def test_every_step_of_every_move_fails_once(box, pinned):
    box.device = "gpu0"
    box.serve({"MEMLEASE_CACHE_SECONDS": "0"}, pinned_capacity=pinned)
    worker = box.worker()
    worker(load_region, "gpu0", 5 * MiB, 1)
    worker(lambda: ml.put("x", pattern(5 * MiB), device="gpu0").size)
    moves = [
        lambda: ml.open("x").swap_out(),
        lambda: ml.open("x").swap_in(),
        lambda: ml.region("model").sleep(),
        lambda: ml.region("model").wake(),
    ]
    for fault in FAULTS:
        for move in moves:
            with failing(box, worker, fault):
                worker(move)
            worker(move)  # A retry, or a harmless repeat.
        assert worker(lambda: has_pattern(ml.get("x")) and has_pattern(*held("model")))
        box.wait_for_used(12 * MiB)
