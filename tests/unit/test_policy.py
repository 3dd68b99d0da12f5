"""MXNet's rounding. The vectors come from running its own pools."""

import pytest

from memlease._internal import native
from memlease._internal.heap.growth import _rounding
from memlease_common.policy import Policy, Strategy

NAIVE = [
    ({}, 1, 4096),
    ({}, 4096, 4096),
    ({}, 4097, 8192),
    ({}, 1000000, 1003520),
    ({}, 2097152, 2097152),
    ({}, 2097153, 4194304),
    ({}, 5242880, 6291456),
    ({}, 100000000, 100663296),
    ({"page_size": 32}, 33, 64),
    ({"page_size": 1000}, 1001, 2000),
    ({"page_size": 1000}, 2097001, 4194304),
    ({"large_round_size": 1}, 2097153, 2101248),
    ({"large_round_size": 3000}, 1, 6000),
    ({"page_size": 4194304}, 1, 4194304),
]
ROUND = [
    ({}, 1, 4096),
    ({}, 4096, 4096),
    ({}, 4097, 8192),
    ({}, 1000000, 1048576),
    ({}, 8388609, 16777216),
    ({}, 16777216, 16777216),
    ({}, 16777217, 33554432),
    ({}, 33554433, 50331648),
    ({}, 100000000, 100663296),
    ({}, 17179869184, 17179869184),
    ({}, 17179869185, 17196646400),
    ({"linear_cutoff": 20}, 32, 4096),
    ({"linear_cutoff": 20}, 4095, 4096),
    ({"linear_cutoff": 20}, 2097153, 3145728),
    ({"linear_cutoff": 20}, 3145728, 3145728),
    ({"linear_cutoff": 34}, 1073741825, 2147483648),
    ({"page_size": 32}, 33, 64),
    ({"page_size": 2097152}, 1, 2097152),
]


@pytest.mark.parametrize(
    ("strategy", "settings", "size", "rounded"),
    [
        *((Strategy.NAIVE, *row) for row in NAIVE),
        *((Strategy.ROUND, *row) for row in ROUND),
        (Strategy.UNPOOLED, {}, 4097, 4097),
    ],
)
def test_rounding(strategy, settings, size, rounded):
    policy = Policy(strategy, **settings)
    heap = native.Heap(
        native.ReleaseUnit.PAGES, 1, 1, 0, native.CPU, _rounding(policy), native.Block
    )
    assert policy.round(size) == heap.footprint(size) == rounded


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        (Strategy.NAIVE, {"page_size": 31}),
        (Strategy.NAIVE, {"large_round_size": 0}),
        (Strategy.NAIVE, {"large_round_size": -1}),
        (Strategy.NAIVE, {"reserve": 101}),
        (Strategy.NAIVE, {"reserve": -1}),
        (Strategy.ROUND, {"page_size": 1000}),
        (Strategy.ROUND, {"linear_cutoff": 19}),
        (Strategy.ROUND, {"linear_cutoff": 35}),
        (Strategy.ROUND, {"page_size": 2097152, "linear_cutoff": 20}),
    ],
)
def test_a_wrong_setting_is_named(strategy, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Policy(strategy, **settings)
