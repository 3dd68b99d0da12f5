"""What an operator sees and does: the listings, the history of events, and cleaning up."""

import json
import os
import pickle
import random
import signal
import subprocess
import sys
import time
import types
from collections import Counter
from multiprocessing.reduction import ForkingPickler

import cloudpickle
import numpy as np
import pytest

import memlease as ml
from harness import TIMEOUT, MiB, wait_until
from harness.inside import drop, fork_until, has_pattern, held, hold, pattern
from harness.tables import KEEPER, open_table, sweep
from memlease.v1.memory_pb2 import DeleteBufferRequest, ListBuffersRequest
from memlease_common.wire import list_all
from memlease_server.core.model import Lease

pytestmark = pytest.mark.operations

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import this file.


def output(box, *arguments):
    done = box.cli(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def listed(box, *flags):
    return json.loads(output(box, "ls", "--json", *flags))["buffers"]


def history(box, *flags):
    return [json.loads(line) for line in output(box, "events", "--json", *flags).splitlines()]


def kinds(events):
    return [each["kind"].removeprefix("EVENT_KIND_") for each in events]


# Owners


def act(seed):
    """One thing that changes who holds what."""
    rng = random.Random(seed)
    name, device = rng.choice("abcd"), rng.choice(["cpu", "gpu0"])
    value = pattern(rng.choice([100, 70_000, 3 * MiB]))
    lasting = {"persistent": rng.random() < 0.7, "replace": True}

    def two_devices():
        import cupy

        ml.put(name, {"host": value, "gpu": cupy.asarray(value)}, **lasting)

    def region():
        with ml.region(name + device, device) as made:
            hold(seed, ml.alloc(3 * MiB, device))
        made.sleep()

    def borrow():
        hold(seed, pickle.loads(bytes(ml.get("loan"))))

    def lend():
        ml.put("loan", pickle.dumps(ml.alloc(MiB, "cpu_shared")), replace=True)

    actions = [
        lambda: ml.put(name, value, device=device, **lasting),
        lambda: ml.put(name, value, device=device, **lasting).swap_out(),
        lambda: [ml.put(f"{name}{n}", b"x" * n * 50, **lasting) for n in range(20)],
        lambda: hold(seed, ml.get(name)),
        lambda: hold(seed, ml.get(f"{name}7")),
        lambda: ml.delete(name),
        lambda: hold(seed, ml.create(f"draft {seed}", MiB, device)),
        lambda: hold(seed, ml.alloc(5 * MiB, device)),
        two_devices,
        region,
        lend,
        borrow,
    ]
    try:
        rng.choice(actions)()
    except ml.Error as error:
        return type(error).__name__
    return None


def unexplained(daemon):
    """The bytes of each device and tier that neither `ps` nor `ls --all` shows."""
    stats = daemon.stats()
    left = Counter({each["name"]: each["usedBytes"] for each in stats["devices"] + stats["tiers"]})
    for lease in stats["leases"]:
        left.subtract({use["device"]: use["reservedBytes"] for use in lease["uses"]})
        left.subtract({"pinned_host": lease["pinnedHostBytes"], "disk": lease["diskBytes"]})
    request = ListBuffersRequest(all=True, unnamed=True, page_size=7)
    while True:
        page = daemon.call("ListBuffers", request)
        for charge in (each for buffer in page.buffers for each in buffer.charges):
            left[charge.pool] -= 0 if charge.lease_id else charge.size_bytes
        if not (token := page.next_page_token):
            return {pool: size for pool, size in left.items() if size}
        request.page_token = token


@pytest.mark.parametrize("seed", range(2))
def test_the_listings_add_up_to_the_statistics(box, seed):
    daemon, rng = box.serve(gpu_capacity=32 * MiB, pinned_capacity=8 * MiB), random.Random(seed)
    workers = [box.worker(fresh=True, tenant=tenant) for tenant in ("one", "one", "two")]
    for step in range(150):
        number = rng.randrange(len(workers))
        if step % 50 == 49:
            workers[number].kill()
            workers[number] = box.worker(fresh=True, tenant="one")
        elif step == 120:
            daemon.restart()
        workers[number](act, rng.getrandbits(32))
        wait_until(lambda: not unexplained(daemon), f"the listings to add up after step {step}")
    assert all(each["usedBytes"] for each in daemon.stats()["devices"][:2])


def test_ps_and_top_show_what_a_process_maps_and_its_regions(box):
    daemon, reader = box.serve(), box.worker(fresh=True, env={"RANK": "3"})
    box.client().put("weights", pattern(8 * MiB))

    def prepare():
        hold("weights", [ml.get("weights"), ml.get("weights")])
        with ml.region("kv cache", "cpu") as cache:
            hold("cache", ml.alloc(MiB, "cpu"))
        cache.sleep()
        ml.region("scratch", "cpu").park()
        return os.getpid()

    pid = reader(prepare)
    wait_until(
        lambda: [each["state"] for each in daemon.lease_of(pid)["regions"]][1:] == ["parked"]
    )
    daemon.restart()
    reader(ml.stats)
    (lease,) = [e for e in json.loads(output(box, "ps", "--json"))["leases"] if e["pid"] == pid]
    assert (lease["mappedBytes"], lease["reservedBytes"]) == (str(8 * MiB), "0")
    for command in "ps", "top":
        shown = output(box, command)
        assert "8 MiB" in shown and "kv cache:asleep,scratch:parked" in shown and "3]" in shown
    assert json.loads(output(box, "top", "--json"))["devices"][0]["usedBytes"] == str(8 * MiB)


SIBLINGS = """
import multiprocessing, sys
import memlease as ml

def work():
    ml.stats()
    multiprocessing.parent_process().join()

if __name__ == "__main__":
    ml.stats()
    multiprocessing.get_context("spawn").Process(target=work, name="loader", daemon=True).start()
    sys.stdin.read()
"""


def test_ps_keeps_the_words_that_tell_workers_apart(box, tmp_path):
    daemon, script = box.serve(), tmp_path / "train.py"
    script.write_text(SIBLINGS)
    filler = [word for number in range(30) for word in (f"--option-{number}", "same")]
    jobs = [
        subprocess.Popen(
            [sys.executable, "train.py", *filler, "--seed", seed, "--last"],
            stdin=subprocess.PIPE,
            env=box.env(),
            cwd=tmp_path,
        )
        for seed in "12"
    ]
    wait_until(lambda: len(daemon.stats()["leases"]) == 4)
    lines = [line[line.index("python") :] for line in output(box, "ps").splitlines()[1:]]
    for job in jobs:
        job.communicate()
    assert len(set(lines)) == 4 and all(len(line) < 110 and "train.py" in line for line in lines)
    assert sum("--seed 2" in line for line in lines) == sum("[loader]" in e for e in lines) == 2


def test_a_deleted_buffer_is_listed_with_its_reader_and_so_is_a_tenant_that_is_all_on_disk(box):
    box.serve(cpu_capacity=20 * MiB)
    reader, client = box.worker(), box.client()
    box.client(tenant="cold").put("archive", pattern(2 * MiB)).swap_out()
    client.put("weights", {"w": np.ones((4, MiB), "float16")}).swap_out()
    pid = reader(lambda: hold("old", ml.get("weights")) or os.getpid())
    client.put("weights", {"w": np.ones((2, MiB), "float32")}, replace=True, ttl=9000)
    with pytest.raises(
        ml.OutOfMemoryError, match=rf"8 MiB, deleted, pinned by pid {pid}\)"
    ) as caught:
        client.alloc(13 * MiB, "cpu")
    assert caught.value.pinning_pids == [pid]
    assert [each["pinningPids"] for each in history(box) if each["holders"]] == [[pid]]

    by_name = {(each["name"], each["deleted"]): each for each in listed(box, "--all")}
    assert by_name.keys() == {("archive", False), ("weights", False), ("weights", True)}
    assert by_name["weights", True]["readerPids"] == [pid]
    assert by_name["weights", False]["creatorPid"] == os.getpid()
    table = output(box, "ls", "--all")
    assert "deleted, held" in table and "2 MiB disk" in table and "2h more" in table
    assert "cold" in box.cli("ls").stderr and "cold" in (top := output(box, "top"))
    assert f"{os.geteuid()} and its labels" in top
    assert "disk" in output(box, "quota", "cold", "--json")

    described = output(box, "describe", "weights")
    assert "float32  (2, 1048576)" in described and f"pid {pid}  python" in described
    assert described.index("float32") < described.index("deleted, held")
    assert "moved to disk" in described and "moved back from disk" in described
    facts = json.loads(output(box, "describe", "weights", "--json"))
    assert [len(facts[key]) for key in ("buffers", "readers", "moves")] == [2, 1, 2]
    assert "has no buffer" in box.cli("describe", "other").stderr
    client.put("object", types.SimpleNamespace(w=np.ones(1 << 14)))
    arrays = output(box, "describe", "object").partition("SIZE\n")[2].partition("\n\n")[0]
    assert [line.split()[0] for line in arrays.splitlines()] == ["-", "(structure)"]


def test_the_json_of_a_listing_has_only_that_listing(box):
    for command, key in ("ps", "leases"), ("quota", "tenants"), ("groups", "groups"):
        assert list(json.loads(output(box, command, "--json"))) == [key]


def test_blocks_that_outlive_their_lender_were_used_when_they_were_lent(box):
    lender, before = box.worker(fresh=True), time.time()
    sent = lender(lambda: pickle.dumps(ml.alloc(MiB, "cpu_shared")))
    lender.exit()
    (row,) = wait_until(lambda: [each for each in listed(box, "--all") if not each["name"]])
    assert before - 1 < row["usedSeconds"] < time.time() + 1
    box.worker()(lambda: pickle.loads(sent).size)


def test_a_small_value_shows_its_creator_and_its_readers(box):
    daemon, writer, reader = box.serve(), box.worker(), box.worker()
    pid = writer(lambda: [ml.put(f"v{n}", b"x") for n in range(200)] and os.getpid())
    wait_until(lambda: any(e.name == "(small values)" for e in list_all(daemon.call, unnamed=True)))
    writer(lambda: ml.put("last", b"x") and None)
    reader(lambda: ml.get("v1") and hold("last", ml.get("last")))
    found = {each["name"]: each for each in listed(box)}
    assert {each["creatorPid"] for each in found.values()} == {pid}
    assert found["last"]["readerPids"] == [reader(os.getpid)] and not found["v2"]["readerPids"]


def test_a_deleted_small_value_is_listed_for_as_long_as_it_is_viewed(box):
    daemon, client, reader, receiver = box.serve(), box.client(), box.worker(), box.worker()
    open_table(client)
    names = "deleted", "replaced", "removed", "sent", "kept", "unread"
    versions = {name: client.put(name, pattern(100)).version for name in names}
    reader(lambda: open_table() or hold("views", [ml.get(name) for name in names[:5]]))
    reader(lambda: ml.get("unread") is None)
    message = reader(lambda: bytes(ForkingPickler.dumps(held("views").pop(3))))
    receiver(lambda: hold("view", pickle.loads(message)))
    for name in "deleted", "sent", "unread":
        client.delete(name)
    client.put("replaced", pattern(100), replace=True)
    output(box, "rm", "removed")

    def deleted():
        found = (each for each in list_all(daemon.call, unnamed=True) if each.deleted)
        return {e.name: (e.version, e.reader_pids) for e in found if e.name != "(small values)"}

    pids = dict.fromkeys(names[:3], reader(os.getpid)) | {"sent": receiver(os.getpid)}
    expected = {name: (versions[name], [pid]) for name, pid in pids.items()}
    wait_until(lambda: deleted() == expected)
    for _ in range(20_000):  # The directory is replaced several times.
        client.put("busy", b"x", replace=True)
    assert deleted() == expected
    assert "deleted, held" in output(box, "describe", "replaced")
    daemon.restart()
    wait_until(lambda: deleted().keys() == {"(a small value)"})
    reader(drop, "views")
    receiver(drop, "view")
    wait_until(lambda: not deleted())


@pytest.mark.parametrize("mapped", [False, True], ids=["through the daemon", "through the table"])
def test_a_small_value_keeps_its_readers_when_it_is_shared(box, mapped):
    daemon, reader = box.serve(), box.worker()
    open_table(client := box.client())
    client.put("name", pattern(100))
    reader(lambda: (mapped and open_table()) or hold("view", ml.get("name")))
    client.open("name").share(everyone=True)

    def rows():
        return [
            (b.deleted, b.reader_pids) for b in list_all(daemon.call, name="name", unnamed=True)
        ]

    assert "0 buffers" in output(box, "rm", "--unused-for", "0", "name")
    assert rows() == [(False, [reader.pid])]
    client.delete("name")
    assert rows() == [(True, [reader.pid])]


def test_small_values_are_read_by_the_forked_children_of_their_own_ended_readers(box):
    daemon, go = box.serve(cpu_capacity=32 * MiB), box.folder / "go"
    open_table(client := box.client())

    def fork(name):
        open_table()
        hold("view", ml.get(name))
        return fork_until(go)

    def readers():
        return {b.name: b.reader_pids for b in list_all(daemon.call) if b.name in children}

    children = {}
    try:
        for name in "a", "b":
            client.put(name, pattern(100))
            children[name] = (parent := box.worker(fresh=True))(fork, name)
            parent.kill()
        wait_until(lambda: readers() == {name: [pid] for name, pid in children.items()})
        with pytest.raises(ml.OutOfMemoryError) as caught:
            client.alloc(32 * MiB, "cpu")
        assert caught.value.pinning_pids == sorted(children.values())
        with pytest.raises(ml.InUseError, match=rf"move: pid {children['a']} .*until it exits"):
            client.open("a").swap_out()
    finally:
        go.touch()


def test_a_refusal_names_only_the_processes_that_view_small_values(box):
    box.serve(cpu_capacity=32 * MiB)
    open_table(client := box.client(), MiB)
    viewer, former = box.worker(), box.worker()
    names = [client.put(str(number), pattern(MiB)).name for number in range(12)]
    viewer(lambda: open_table() or hold("views", list(map(ml.get, names))))
    former(lambda: open_table() or all(has_pattern(ml.get(name)) for name in names))
    with pytest.raises(ml.OutOfMemoryError) as caught:
        client.alloc(24 * MiB, "cpu")
    assert caught.value.pinning_pids == [viewer(os.getpid)]


def test_a_tables_age_is_that_of_its_making_also_after_the_daemon_was_killed(box):
    daemon, sleeper = box.serve(supervise=False), box.worker()
    sleeper(lambda: open_table() or hold("view", ml.get(KEEPER)))
    began = time.time()
    daemon.restart()
    sleeper(lambda: [ml.put(str(number), bytes(5000)) for number in range(2000)] and None)
    ages = [began - each.published_seconds for each in list_all(daemon.call, unnamed=True)]
    assert len(ages) > 2001 and max(map(abs, ages)) < 600


# The history


def test_refusals_are_kept_with_their_holders_and_logged_at_a_limited_rate(box):
    daemon, hog, other = box.serve(cpu_capacity=16 * MiB), box.worker(), box.worker(tenant="late")
    pid = hog(lambda: hold("x", ml.alloc(12 * MiB, "cpu")) or os.getpid())
    assert (
        other(lambda: [ml.alloc(8 * MiB, "cpu", failsafe=True) for _ in range(50)]) == [None] * 50
    )
    assert daemon.log.count("cannot allocate 8 MiB") == 10
    history(box)
    daemon.restart()

    events = history(box, "--since", "1 hour")
    refusals = [each for each in events if each["kind"] == "EVENT_KIND_OUT_OF_MEMORY"]
    assert sum(int(each["count"]) for each in refusals) == 50
    assert (refusals[0]["sizeBytes"], refusals[0]["pid"]) == (str(8 * MiB), other(os.getpid))
    assert refusals[0]["holders"][0]["pid"] == pid
    assert kinds(events)[-1] == "DAEMON_STARTED" and "killed" in events[-1]["message"]
    assert f"Held by pid {pid}" in output(box, "events", "--tenant", "late")
    assert set(kinds(history(box, "--tenant", "another"))) == {"DAEMON_STARTED"}
    assert not history(box, "--since", "2100-01-01 12:00")


def test_refusals_of_different_sizes_are_different_events(box):
    box.serve(cpu_capacity=16 * MiB)
    box.worker()(lambda: [ml.alloc(n * MiB, "cpu", failsafe=True) for n in (20, 20, 30)])
    noon = f"ZONE{time.gmtime().tm_hour - 12}"
    for since in "yesterday", " Today", "9:00", "15:00":  # The last is yesterday's.
        _, twice, once = box.cli("events", "--since", since, TZ=noon).stdout.splitlines()
        assert "allocate 20 MiB" in twice and twice.endswith("[2 times]") and "30 MiB" in once
    assert not box.cli("events", "--since", "2999-01-01 15:00").stdout
    assert "yesterday" in box.cli("events", "--since", "25:00").stderr


def test_a_regions_eviction_names_the_region_and_the_request(box):
    def park():
        with (region := ml.region("cache", "cpu")):
            hold("array", ml.zeros(10 * MiB, "u1", "cpu"))
        region.park()

    box.serve(cpu_capacity=16 * MiB)
    box.worker(fresh=True)(park)
    pid = box.worker()(lambda: ml.alloc(10 * MiB, "cpu").free() or os.getpid())
    assert (
        "the parked region 'cache' (10 MiB on cpu0) moved to disk: "
        f"evicted because pid {pid} needed 10 MiB"
    ) in output(box, "events")


@pytest.mark.parametrize(
    ("command", "program"),
    [
        ("python3.11 -u -W ignore -Xdev /srv/load.py -c x", "load.py"),
        ("python -m uvicorn app [rank 1]", "uvicorn"),
        ("python -Ic import x", "python"),
        ("python [Process-1]", "python"),
        ("/bin/ray::Worker -x y", "ray::Worker"),
        ("", ""),
    ],
)
def test_a_creator_is_named_after_its_script(command, program):
    assert Lease.program.func(types.SimpleNamespace(command=command)) == program


def test_a_worker_dies_only_if_it_does_not_exit_in_order(box):
    daemon = box.serve()
    start = "import os, multiprocessing as mp, memlease as ml\nwork = lambda: ml.alloc(9, 'cpu')\n"
    endings = {
        "x = work()": None,
        "x = work(); raise SystemExit(3)": None,
        "p = mp.get_context('fork').Process(target=work); p.start(); p.join()": None,
        "x = work(); os.kill(os.getpid(), 9)": "killed",
        "x = work(); {}['key']": "it exited with KeyError: 'key'. It had",
        "p = mp.get_context('fork').Process(target=lambda: 1 / work().size / 0); p.start()": "Zero",
        "with mp.Pool(1) as p: p.apply_async(stall); started.wait()": None,
        "with mp.get_context('forkserver').Pool(1) as p: p.apply(ml.stats)": None,
        "stalled().kill()": "killed",
        "os.system(f'kill {stalled().pid}')": "killed",
    }
    start += """mp.set_start_method('fork'); started = mp.Event()
def stall(): x = work(); started.set(); sum(range(1 << 60))  # No Python handler could run.
def stalled(): (p := mp.Process(target=stall)).start(); started.wait(); return p
"""
    for code in endings:
        command = [sys.executable, "-c", start + code]
        subprocess.run(command, env=box.env(), capture_output=True, timeout=TIMEOUT)
        wait_until(lambda: not daemon.stats()["leases"])
    deaths = [each["message"] for each in history(box) if each["kind"] == "EVENT_KIND_WORKER_DIED"]
    expected = list(filter(None, endings.values()))
    assert len(deaths) == len(expected) and all(map(str.__contains__, deaths, expected))


def test_events_follows_evictions_barriers_and_losses_through_a_restart(box):
    daemon = box.serve(cpu_capacity=16 * MiB, no_supervise=True)
    command = [sys.executable, "-m", "memlease_server", "events", "--follow"]
    with subprocess.Popen(command, env=box.env(), stdout=subprocess.PIPE, text=True) as follower:

        def expect(*words):
            line = follower.stdout.readline()
            assert all(word in line for word in words), line

        try:
            expect("start")
            worker = box.worker(fresh=True)
            worker(lambda: [ml.put(name, pattern(10 * MiB)) for name in ("old", "new")] and None)
            expect("eviction", "'old'", f"because pid {worker(os.getpid)} needed 10 MiB")
            with pytest.raises(ml.BarrierError):
                worker(lambda: ml.Group("pair", 2, 0).barrier(timeout=0.05))
            expect("barrier", "group 'pair' is broken")
            worker.kill()
            expect("death")
            daemon.restart()
            expect("start", "killed")
            expect("loss", "'new'", "only in memory")
        finally:
            follower.send_signal(signal.SIGINT)
    assert follower.returncode == 0
    assert output(box, "rm", "--all").endswith("deleted 2 buffers, 20 MiB\n")


def test_the_history_is_bounded_survives_damage_and_is_read_without_a_daemon(box):
    daemon, client = box.serve(), box.client()
    buffer = client.put("x", pattern(2 * MiB))
    output(box, "quota", "a", "cpu", "1GiB")
    daemon.stop()
    (path,) = daemon.swap_dir.parent.rglob("history-*.db")
    stopped = box.cli("events", MEMLEASE_STATE_DIR=str(path.parent)).stdout
    assert "the quota on cpu0 is 1 GiB" in stopped and stopped.endswith("the daemon stopped\n")

    path.write_bytes(b"rubbish" * 1000)
    with daemon.altered("import memlease_server.history as h; h.MAX_OF_A_KIND = 5"):
        daemon.start()
    output(box, "quota", "a", "cpu", "none")
    for _ in range(20):
        buffer.swap_in()
        buffer.swap_out()
    assert len(json.loads(output(box, "describe", "x", "--json"))["moves"]) == 10
    assert kinds(history(box)) == ["DAEMON_STARTED", "QUOTA_CHANGED"]


# Cleaning up


def test_rm_selects_by_name_by_pattern_and_by_last_use(box):
    daemon, client = box.serve(), box.client()
    for name in "run-1/a", "run-1/b", "run-10/a", "run-*", "read", "viewed":
        client.put(name, pattern(2 * MiB))
    for number in range(40):
        client.put(f"small {number}", b"x")
    box.client(tenant="other").put("run-1/a", b"x")

    def names():
        return {each.name for each in client.list_buffers()}

    before = names()
    assert output(box, "rm", "--match", "run-1/*", "--dry-run") == (
        "run-1/a\nrun-1/b\nwould delete 2 buffers, 4 MiB\n"
    )
    assert "use --match" in box.cli("rm", "run-1/*").stderr
    for wrong in [], ["--all", "read"], ["--match", "a", "b"], ["--unused-for", "7"]:
        assert box.cli("rm", *wrong).returncode == 2
    assert "0 buffers" in output(box, "rm", "--unused-for", "1h") and names() == before
    output(box, "rm", "run-*")
    output(box, "rm", "--match", "run-1/*")
    assert before - names() == {"run-*", "run-1/a", "run-1/b"}

    def latest_use():
        return max(each.used_seconds for each in list_all(daemon.call))

    wait_until(lambda: time.time() > latest_use() + 1.1)
    cut = time.time() - 1
    client.open("run-10/a").swap_out()  # A move is no use.
    hold("view", client.get("viewed"))
    client.get("read"), client.get("small 39")
    kept = {each.name for each in list_all(daemon.call) if each.used_seconds > cut}
    assert kept == {"read", "viewed", "small 39"}
    assert "viewed" not in output(box, "rm", "--unused-for", "0")
    assert "viewed" in names() and "run-10/a" not in names() and "small 0" not in names()
    output(box, "rm", "--all")
    assert not names() and has_other(box) and held("view")[0] == pattern(1)[0]
    drop("view")


def test_a_use_after_the_listing_or_a_view_that_lasted_saves_a_buffer_from_rm(box):
    daemon, client = box.serve(), box.client()
    client.put("large", pattern(2 * MiB))
    for number in range(40):
        client.put(f"small {number}", b"x")
    reader = box.worker(fresh=True)
    reader(lambda: hold("view", ml.get("small 38")))
    listed_at = time.time() + 1.1  # A small value has only the second of its use.
    wait_until(lambda: time.time() > listed_at + 0.6)
    sweep(client)
    reader.kill()
    client.get("large"), client.get("small 39")

    def delete(name):
        daemon.call("DeleteBuffer", DeleteBufferRequest(name=name, unused_since_seconds=listed_at))

    delete("small 37")
    for name in "large", "small 38", "small 39":
        with pytest.raises(ml.InUseError):
            delete(name)
    assert all(time.time() - each.published_seconds < 600 for each in list_all(daemon.call))


def has_other(box):
    return output(box, "rm", "--all", "--tenant", "other").startswith("run-1/a\n")


def test_an_expiry_is_set_changed_and_removed_and_outlasts_a_restart(box, tmp_path):
    daemon, client = box.serve(), box.client()
    np.save(tmp_path / "a.npy", np.arange(3))
    output(box, "put", "a", tmp_path / "a.npy", "--ttl", "1h30m")
    for number in range(40):
        client.put(f"small {number}", b"x")
    assert output(box, "expire", "small 39", "2 days") == "small 39 expires in 2d\n"
    daemon.restart()
    ttls = {each["name"]: each["ttlSeconds"] for each in listed(box) if "ttlSeconds" in each}
    assert ttls == pytest.approx({"a": 5400, "small 39": 172800}, abs=120)
    output(box, "expire", "small 39", "never")
    output(box, "expire", "a", "10ms")
    wait_until(lambda: not any("ttlSeconds" in each for each in listed(box)))
    assert len(client.list_buffers()) == 40 and box.cli("expire", "a", "1h").returncode == 1
