import os
from pathlib import Path

import pytest

from memlease_common import runtime
from memlease_common.policy import Policy, Strategy
from memlease_server import config

CLEAN = 'cpu_capacity = "8GiB"\nswap_dir = "swap"\ngpu_pool_strategy = "round"\n'


@pytest.fixture
def load(tmp_path):
    def load(content, flags=(), env=()):
        file = tmp_path / "memlease.toml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return config.load(file, dict(flags), dict(env))

    return load


def test_a_flag_beats_a_variable_which_beats_the_file(load, tmp_path):
    env, flags = {"MEMLEASE_CPU_CAPACITY": "2B"}, {"cpu_capacity": "3B"}
    assert load(CLEAN).cpu_capacity == 8 << 30
    assert load(CLEAN, env=env).cpu_capacity == 2
    assert load(CLEAN, flags, env).cpu_capacity == 3
    assert load(CLEAN).swap_dir == tmp_path / "swap"
    named = {"MEMLEASE_CONFIG": str(tmp_path / "memlease.toml")}
    assert config.load(None, {}, named) == load(CLEAN)


@pytest.mark.parametrize(
    ("kind", "name"), [("cpu", "CPU"), ("gpu", "GPU"), ("pinned", "CPU_PINNED")]
)
@pytest.mark.parametrize("page", ["POOL_PAGE_SIZE", "MEM_POOL_PAGE_SIZE"])
def test_mxnets_variables_lie_beneath_our_settings(load, kind, name, page):
    given = {page: "64", "MEM_POOL_TYPE": "Round", "MEM_LARGE_ALLOC_ROUND_SIZE": "1"}
    given |= {"MEM_POOL_ROUND_LINEAR_CUTOFF": "20", "MEM_POOL_RESERVE": "9"}
    env = {f"MXNET_{name}_{key}": value for key, value in given.items()}
    expected = dict.fromkeys(["cpu", "gpu", "pinned"], Policy())
    assert load("", env=env).policies == expected | {kind: Policy(Strategy.ROUND, 64, 1, 20, 9)}

    env |= {"MXNET_USE_NAIVE_STORAGE_MANAGER": "1"}
    assert not any(policy.caches for policy in load("", env=env).policies.values())
    ours = load(f'{kind}_pool_strategy = "naive"\n{kind}_pool_reserve = 0', env=env)
    assert ours.policies[kind] == Policy(Strategy.NAIVE, 64, 1, 20, 0)
    with pytest.raises(ValueError, match=f"MXNET_{name}_{page} cannot be '-1'"):
        load("", env=env | {f"MXNET_{name}_{page}": "-1"})


def test_each_kind_of_memory_has_its_own_policy(load):
    policies = load(CLEAN, env={"MEMLEASE_PINNED_POOL_PAGE_SIZE": "64KiB"}).policies
    assert policies == {
        "cpu": Policy(),
        "gpu": Policy(Strategy.ROUND),
        "pinned": Policy(page_size=65536),
    }


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}").replace("\n", "\N{IDEOGRAPHIC SPACE}\n"),
        CLEAN.replace("8GiB", " 8 gb ").replace("round", "Round"),
        CLEAN.replace("8GiB", "8Gi"),
        CLEAN.replace('"8GiB"', "8_589_934_592"),
        CLEAN.replace("cpu_capacity", "  CPU-Capacity"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "capacity"),
    [("0.5", 0.5), ('"80%"', 0.8), ("1", 1.0), ("1.0", 1.0), ("0", 0), ('"1.5GiB"', 3 << 29)],
)
def test_a_gpus_capacity_is_a_size_or_a_fraction(load, text, capacity):
    found = load(f"gpu_capacity = {text}").gpu_capacity
    assert (found, type(found)) == (capacity, type(capacity))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("cpu_capcity = 1", "line 4: 'cpu_capcity' is not a setting: did you mean cpu_capacity"),
        ("[daemon]", "line 4: 'daemon' is not a setting: the only tables are"),
        ('swap_capacity = "lots"', "line 4: 'swap_capacity' cannot be 'lots'"),
        ("swap_capacity = -1", "line 4: 'swap_capacity' cannot be '-1'"),
        ("swap_capacity = [1]", "line 4: 'swap_capacity' takes one"),
        ("swap_capacity = 8GiB", "line 4.* in 'swap_capacity = 8GiB'"),
        ("```", "line 4.* in '```'"),
        ("gpu_capacity = 1.5", "a size needs a unit"),
        ("gpu_capacity = 90", "line 4: .* '90%' or '90GiB'"),
        ("pinned_capacity = 0.25", "line 4: .* add a unit"),
        ('listen = "everywhere"', "HOST:PORT"),
        ("cpu-capacity = 1", "set twice"),
        ('cpu_pool_strategy = "best"', "choose one of naive, round, unpooled"),
        ('log_format = "jsno"', "line 4: 'log_format' .* Did you mean json"),
        ("swap_capacity = true", "line 4: 'swap_capacity' takes one"),
        ("gpu_pool_page_size = 1000", "line 4: 'gpu_pool_page_size' must be a power of two"),
        ('gpu_pool_page_size = "1GiB"', "line 4: 'gpu_pool_page_size' must not exceed"),
        ("CPU-pool-reserve = 101", "line 4: 'CPU-pool-reserve' must be a percentage"),
    ],
)
def test_a_mistake_is_named(load, line, complaint):
    with pytest.raises(ValueError, match=complaint):
        load(CLEAN + line)


@pytest.mark.parametrize("kind", ["cpu", "gpu", "pinned", "swap"])
def test_every_capacity_takes_a_share_and_refuses_a_small_bare_number(load, kind):
    key = f"{kind}_capacity"
    for text, capacity in {"80%": 0.8, "12.5 %": 0.125, "0": 0, "1048576": 1 << 20}.items():
        assert getattr(load("", {key: text}), key) == capacity
    for given in [f"{key} = 8"], ["", {key: "8"}], ["", {}, {f"MEMLEASE_{key.upper()}": "8"}]:
        with pytest.raises(ValueError, match=r"did you mean 8GiB\?"):
            load(*given)
    with pytest.raises(ValueError, match=r"did you mean 64000MiB\?"):
        load("", {key: "64000"})
    with pytest.raises(ValueError, match="at most 100%"):
        load("", {key: "101%"})


@pytest.mark.parametrize("key", ["runtime_dir", "swap_dir", "state_dir"])
def test_variables_in_a_path_are_expanded(load, key):
    env, path = {"SCRATCH": "/scratch", "JOB": "7"}, "$SCRATCH/${JOB}a/$"
    from_variable = load("", env=env | {f"MEMLEASE_{key.upper()}": path})
    for settings in load(f'{key} = "{path}"', env=env), load("", {key: path}, env), from_variable:
        assert str(getattr(settings, key)) == "/scratch/7a/$"


@pytest.mark.parametrize("path", ["${SCRATCH/x", "${SCRATCH:-/x}", "$(pwd)/x", "~no-such-user/x"])
def test_a_path_that_cannot_be_expanded_is_an_error(load, path):
    with pytest.raises(ValueError, match=r"needs a shell|no known home"):
        load("", {"swap_dir": path}, {"SCRATCH": "/scratch"})


@pytest.mark.parametrize("env", [{}, {"SCRATCH": ""}, {"SCRATCH": "$HOME"}])
def test_a_variable_with_no_plain_value_is_an_error(load, env):
    with pytest.raises(ValueError, match=r"line 1: 'swap_dir' .* uses \$SCRATCH, which"):
        load('swap_dir = "$SCRATCH/swap"', env=env)


@pytest.mark.parametrize("variable", ["MEMLEASE_ADDRESS", "MEMLEASE_RUNTIME_DIR"])
def test_clients_expand_an_address_as_the_daemon_does(monkeypatch, variable):
    def clients():
        return runtime.given_address() or runtime.user_runtime_dir()

    monkeypatch.delenv("MEMLEASE_ADDRESS", raising=False)
    monkeypatch.setenv(variable, "${SCRATCH}/run")
    monkeypatch.setenv("SCRATCH", "/scratch")
    assert clients() == config.load(None, {}, os.environ).runtime_dir == Path("/scratch/run")
    monkeypatch.delenv("SCRATCH")
    with pytest.raises(ValueError, match="is not set"):
        clients()


def test_an_odd_space_in_a_path_is_part_of_it(load):
    assert load("swap_dir =\xa0'a\xa0b'").swap_dir.name == "a\xa0b"


def test_a_wrong_flag_or_variable_or_a_missing_file_is_named(load, tmp_path):
    with pytest.raises(ValueError, match="--cpu-capacity cannot be 'x'"):
        load("", {"cpu_capacity": "x"})
    with pytest.raises(ValueError, match="MEMLEASE_IDLE_EXIT cannot be '-1'"):
        load("", env={"MEMLEASE_IDLE_EXIT": "-1"})
    with pytest.raises(ValueError, match="MEMLEASE_CPU_POOL_PAGE_SIZE must be at least 32"):
        load("cpu_pool_page_size = 64", env={"MEMLEASE_CPU_POOL_PAGE_SIZE": "8"})
    with pytest.raises(ValueError, match="cannot read the config"):
        config.load(tmp_path / "absent.toml", {}, {})


def test_tenants_rules_for_single_devices_come_last(load):
    rules = load(
        '[tenants.a]\nquota = { gpu0 = "1KiB", GPU = "2B", all = 0 }\nPriority = -1'
    ).tenants
    assert rules == [
        ("a", "quota", "all", 0),
        ("a", "quota", "gpu", 2),
        ("a", "quota", "gpu0", 1024),
        ("a", "priority", "all", -1),
    ]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("qouta = 1", "did you mean quota"),
        ('quota = "lots"', "not a size"),
        ("quota = { tpu0 = 1 }", "not a device name"),
        ("quota = { gpu = 0.5 }", "add a unit"),
        ("quota = { gpu = 8 }", "did you mean 8GiB"),
        ("swap_capacity = 1", "goes above the first"),
        ("priority = 1.5", "not a priority"),
    ],
)
def test_a_mistake_in_a_tenant_is_named(load, line, complaint):
    with pytest.raises(ValueError, match=f"line 7: '{line.split()[0]}' has a .*{complaint}"):
        load(f"{CLEAN}[tenants.other]\nquota = 0\n[tenants.team]\n{line}")


def test_with_no_runtime_directory_it_serves_where_clients_look(tmp_path):
    env, file = {"MEMLEASE_ADDRESS": "/clients"}, tmp_path / "memlease.toml"
    file.write_text('runtime_dir = "/own"')
    found = [str(config.load(each, {}, env).runtime_dir) for each in (None, file)]
    assert found == ["/clients", "/own"]
