"""A coordinator's state, under messages that are late or repeated."""

import random

import pytest

from memlease.v1.group_pb2 import (
    Arrival,
    Join,
    Letter,
    MeetRequest,
    MeetResponse,
    Overdue,
    Payloads,
    Release,
)
from memlease_common.groups.protocol import ALL_GATHER, batches, ranges_text
from memlease_server.core.coordinator import Coordinator
from memlease_server.relay.etcd_client import notices

NODES = {"a": [0, 1], "b": [2, 3]}


def join(label, ranks):
    return MeetRequest(join=Join(name="g", size=4, node=label, ranks=ranks))


def arrival(ranks, **fields):
    return MeetRequest(arrival=Arrival(ranks=ranks, **fields))


@pytest.fixture
def responses():
    return []


@pytest.fixture
def coordinator(responses):
    coordinator = Coordinator(join("a", [0]).join, lambda _, response: responses.append(response))
    for node, ranks in NODES.items():
        coordinator.receive(node, join(node, ranks), 0)
    responses.clear()
    return coordinator


def test_no_repeated_request_lets_a_round_end_before_its_slowest_rank(coordinator, responses):
    chance, sent = random.Random(0), [(node, join(node, NODES[node])) for node in NODES]
    for generation in range(1000):
        for rank in chance.sample(range(4), 4):
            for node, repeat in chance.choices(sent[:2] + sent[-8:], k=3):
                coordinator.receive(node, repeat, 0)
            assert coordinator.generation == generation
            payloads = Payloads(by_rank={rank: b"%d" % generation})
            request = arrival([rank], generation=generation, call=ALL_GATHER, payloads=payloads)
            sent.append(("ab"[rank // 2], request))
            coordinator.receive(*sent[-1], 0)
        assert responses[-1].release.generation == generation
        assert responses[-1].release.payloads.by_rank == dict.fromkeys(range(4), b"%d" % generation)
    assert sum(each.HasField("release") for each in responses) == 1000


def test_a_node_that_ignores_the_roll_call_is_missing_whole(coordinator, responses):
    coordinator.receive("a", arrival([0, 1], waited_seconds=5), 10)
    coordinator.receive("a", MeetRequest(overdue=Overdue(rank=1)), 10)
    coordinator.tick(10.1)
    assert responses[-1].stall.roll_call and not coordinator.broken
    coordinator.tick(10.5)
    assert responses[-1].failure.missing_ranks == [2, 3]
    assert "waited 5.5 s" in responses[-1].failure.message


def test_a_round_may_still_end_during_the_roll_call(coordinator, responses):
    coordinator.receive("a", arrival([0, 1]), 0)
    coordinator.receive("a", MeetRequest(overdue=Overdue(rank=1)), 0)
    coordinator.receive("b", arrival([2, 3], answers=True), 0)
    coordinator.receive("a", MeetRequest(overdue=Overdue(rank=1)), 0)
    coordinator.tick(100)
    assert (coordinator.generation, coordinator.broken) == (1, False)


def test_a_node_that_comes_back_breaks_the_group_that_it_left(coordinator, responses):
    coordinator.receive("b again", join("b", [2]), 0)
    assert [each.failure.missing_ranks for each in responses] == [[2, 3]]


def test_over_etcd_responses_share_a_notice_as_far_as_a_request_holds_them(coordinator, responses):
    for _ in range(1000):
        coordinator.receive("a", join("a", [0]), 0)
    assert len(list(notices([Letter(response=each) for each in responses], [0]))) == 1

    parts = batches(dict.fromkeys(range(40), bytes(64 << 10)))
    responses += [MeetResponse(release=Release(payloads=part)) for part in parts]
    sent = list(notices([Letter(response=each) for each in responses], [0]))
    assert [letter.response for notice in sent for letter in notice.letters] == responses
    assert max(notice.ByteSize() for notice in sent) < 1.5 * 2**20


def test_ranks_are_shown_as_runs():
    assert ranges_text([9, 0, 1, 2, 4, 5]) == "0-2,4-5,9"
    assert ranges_text(range(0, 100, 2), most=2) == "0,2,..."
