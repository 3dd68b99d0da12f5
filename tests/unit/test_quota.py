"""Quotas as people write them."""

import pytest

from memlease_common.quota import format_quota, parse_quota, tightest

GiB = 1 << 30
UUID = "GPU-01234567-89ab-cdef-0123-456789abcdef"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (5, {"all": 5}),
        ("1048576", {"all": 1 << 20}),
        ("8Gi", {"all": 8 * GiB}),
        ("gpu=8GiB,cpu=32GiB", {"gpu": 8 * GiB, "cpu0": 32 * GiB}),
        (" CUDA = 8 gb ; cpu=0, ", {"gpu": 8 * GiB, "cpu0": 0}),
        (f"cuda:1=1G,{UUID.upper()}=2G", {"gpu1": GiB, UUID: 2 * GiB}),
    ],
)
def test_a_quota_is_read_and_written_back(text, expected):
    assert parse_quota(text) == expected == parse_quota(format_quota(expected))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("8GiB,cpu=1GiB", "'8GiB' does not start with gpu="),
        ("xpu=1GiB", "does not start with gpu="),
        ("gpu=1GiB cpu=2GiB", "does not start with gpu="),
        ("gpu=1,5GiB", "'5GiB' does not start with gpu="),
        ("8", "did you mean 8GiB"),
        ("cpu=1GiB,gpu= 8", "did you mean 8GiB"),
        ("gpu=", "'' is not a size"),
        ("cpu=1GiB,cpu0=2GiB", "two sizes for cpu0"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(ValueError, match=message):
        parse_quota(text)


def test_the_tightest_cap_wins_on_each_device():
    assert tightest({"gpu": 1, "cpu0": 9}, {"cpu0": 2, "all": 5}) == {"gpu": 1, "cpu0": 2, "all": 5}
