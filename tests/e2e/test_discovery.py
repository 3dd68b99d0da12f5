"""How the nodes of a job find the coordinator that its rank 0 starts."""

import contextlib
import socket

import pytest

import memlease as ml
from harness import TIMEOUT
from harness.groups import HOST, free_ports
from harness.inside import held, hold


@pytest.fixture
def port():
    """Another job listens on the next one."""
    with contextlib.ExitStack() as stack:
        while True:
            (port,) = free_ports(1)
            with contextlib.suppress(OSError, OverflowError):
                stack.enter_context(socket.create_server((HOST, port + 1)))
                break
        yield port


@pytest.fixture
def node(box, port):
    """Gives a process that is the only rank of its node, in a job of two."""

    def start(rank, prefix=(), **more):
        env = {"RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
        env |= {"MASTER_ADDR": HOST, "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        env["MEMLEASE_ADDRESS"] = str(box.folder / str(rank))
        env["TORCHELASTIC_RESTART_COUNT"] = str(rank)  # Each node's agent counts its own.
        return box.bare_worker(env | more, prefix)

    return start


def join(name="world"):
    hold("group", ml.Group.from_env(name))


def gather():
    return held("group").all_gather(b"%d" % held("group").rank, timeout=TIMEOUT)


def everywhere(workers, call):
    return [worker.result() for worker in [worker.start(call) for worker in workers]]


def meet(workers, name="world"):
    for worker in reversed(workers):  # Rank 0 is last, and nobody's constructor waits for it.
        worker(join, name)
    assert everywhere(workers, gather) == [[b"0", b"1"]] * 2


def use_pytorch():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()


def host_a_store(port):
    import torch.distributed as dist

    hold("store", dist.TCPStore(HOST, port, is_master=True))


@pytest.mark.parametrize("store", [False, pytest.param(True, marks=pytest.mark.pytorch)])
def test_nodes_meet_in_several_groups_and_again_after_a_restart(box, node, port, store):
    if store:
        box.bare_worker()(host_a_store, port)
    for _ in range(2):
        workers = [node(rank, TORCHELASTIC_USE_AGENT_STORE=str(store)) for rank in range(2)]
        meet(workers, "readers")
        meet(workers)
        scheme = "store" if store else "udp"
        assert workers[1](lambda: held("group").coordinator) == f"{scheme}://{HOST}:{port}"
        for worker in workers:
            worker.kill()


@pytest.mark.pytorch
def test_pytorch_can_have_the_port_afterwards_and_then_its_store_is_used(node):
    workers = [node(0), node(1)]
    meet(workers)
    everywhere(workers, use_pytorch)
    meet(workers, "later")
    assert workers[1](lambda: held("group").coordinator).startswith("store://")


def test_a_master_whose_own_name_means_loopback_is_reached(box, node, hosts):
    workers = []
    for rank, address in enumerate(["127.0.1.1", "192.0.2.1"]):
        (names := box.folder / f"hosts{rank}").write_text(f"{address} master\n")
        script = f'mount --bind {names} /etc/hosts && exec "$@"'
        prefix = [*hosts[rank], "unshare", "--mount", "sh", "-c", script, "-"]
        workers.append(node(rank, prefix, MASTER_ADDR="master", MEMLEASE_NETWORK_TOKEN="secret"))
    meet(workers)


def test_a_rank_0_that_never_comes_is_named(node):
    worker = node(1)
    worker(join)
    with pytest.raises(ml.BarrierError, match=r"rank 0 has not called .* MEMLEASE_COORDINATOR"):
        worker(lambda: held("group").barrier(0))


def test_rank_0_says_why_it_cannot_be_found(node, port):
    with pytest.raises(ml.DaemonUnavailableError, match=r"store at .* does not answer"):
        node(0, TORCHELASTIC_USE_AGENT_STORE="True")(join)
    with socket.socket(type=socket.SOCK_DGRAM) as taken:
        taken.bind((HOST, port))
        with pytest.raises(ml.Error, match=r"cannot listen .* another MASTER_PORT"):
            node(0)(join)
