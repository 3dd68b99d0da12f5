import gc
import os
import shutil
import signal

import cloudpickle
import hypothesis
import pytest

from gpu_stages import Stage
from harness import scratch_directory
from harness.box import Box, Pool, RealGpus
from harness.machine import Machine
from standin import StandIn

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
hypothesis.settings.register_profile("unshrunk", phases=[hypothesis.Phase.generate])  # For mutants.

_FINDS_A_DAEMON = "MEMLEASE_", "SLURM_", "PBS_"


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="use the machine's own driver")
    parser.addoption("--optional", action="append", default=[], help="skip what lacks this package")
    parser.addoption("--stage", help="run one stage of the GPU check")
    parser.addoption("--results", help="where that stage writes down each result")


def is_gpu_check(config):
    """Over the stand-in too, it runs what it would run on a GPU."""
    return config.getoption("--real-gpu") or config.getoption("--stage")


def pytest_configure(config):
    if config.getoption("--stage"):
        config.pluginmanager.register(Stage(config))
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every worker would compile PyTorch.
    for name in [name for name in os.environ if name.startswith(_FINDS_A_DAEMON)]:
        del os.environ[name]  # No test may find the user's own daemon.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its threads would be a third of a worker's start.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Spinning threads would starve the other tests.
    # A shell's background job ignores Ctrl-C, and every worker would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # Many tests end with a collection, which need not look at the modules.


def parameters_of(item):
    return getattr(getattr(item, "callspec", None), "params", {})


def pytest_collection_modifyitems(config, items):
    real, check = config.getoption("--real-gpu"), is_gpu_check(config)
    left_out = {"standin"} if check else set()
    if not check and "torch_cuda" not in config.getoption("markexpr"):
        left_out.add("torch_cuda")
    if getattr(config, "workerinput", {}).get("workercount", 1) > 1:
        left_out.add("alone")  # `make test` runs them all afterwards.
    on_request = "slow", "numpy_suite", "systemd", "dist", "vllm"
    left_out |= {mark for mark in on_request if mark not in config.getoption("markexpr")}
    for module in {item.module for item in items if "e2e" in item.path.parts}:
        cloudpickle.register_pickle_by_value(module)  # Workers cannot import test files.
    deselected = [
        item
        for item in items
        if any(map(item.get_closest_marker, left_out))
        or (check and parameters_of(item).get("device") == "cpu")
    ]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]
    for item in items:
        if item.get_closest_marker("real_gpu") and not real:
            item.add_marker(pytest.mark.skip(reason="needs a real GPU: run `make gpu-check`"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except ModuleNotFoundError as error:  # A worker's is raised here too.
        if error.name in item.config.getoption("--optional"):
            pytest.skip(f"needs {error.name}")
        raise


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(scope="session")
def need(pytestconfig):
    """Skips a test that lacks a program or a right, except in CI, where that is a failure."""

    def check(what, present=None):
        if not (shutil.which(what) if present is None else present):
            strict = os.environ.get("CI") and not is_gpu_check(pytestconfig)
            (pytest.fail if strict else pytest.skip)(f"needs {what}")

    return check


@pytest.fixture(scope="session")
def pool(pytestconfig):
    with scratch_directory() as folder:
        real = pytestconfig.getoption("--real-gpu")
        pool = Pool(RealGpus() if real else StandIn(folder / "gpus", capacities=[2 << 30] * 4))
        yield pool
        pool.close()


@pytest.fixture
def box(pool, request):
    """One machine's daemon and workers, on the `device` and `transport` that the test takes.

    Afterwards all memory must have come back, and the driver must have no complaint.
    """
    chosen = parameters_of(request.node)
    with scratch_directory() as folder:
        box = Box(pool, folder, chosen.get("device", "cpu"), chosen.get("transport", "local"))
        try:
            yield box
            box.check_nothing_is_left()
        finally:
            box.close()


@pytest.fixture
def machine(box, need):
    need("root", os.geteuid() == 0)
    yield (machine := Machine(box))
    machine.stop_everything()


@pytest.fixture(params=["cpu", "gpu0"])
def device(request):
    return request.param


@pytest.fixture(params=["local", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def distilgpt2(need):
    """The folder that it was downloaded to."""
    import huggingface_hub

    files = ["*config.json", "model.safetensors", "tokenizer.json", "vocab.json", "merges.txt"]
    try:
        return huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=files)
    except OSError as error:
        need(f"distilbert/distilgpt2 from Hugging Face ({type(error).__name__})", False)
