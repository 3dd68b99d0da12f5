"""vLLM's official wheel on the host, where it computes real tokens."""

import ctypes
import mmap
import re
from pathlib import Path

import pytest

import memlease as ml
from harness import MiB, engines, vllm_kernels
from harness.inside import drop, fill, has_pattern, held, hold

pytestmark = pytest.mark.vllm

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPACITY = 768 * MiB  # Room for one copy of it.


@pytest.fixture(scope="module")
def processes(pool):
    env = pool.env | {"VLLM_TARGET_DEVICE": "cpu"}
    with engines.two_workers(env, vllm_kernels.on_host) as workers:
        yield workers


@pytest.fixture
def workers(box, processes):
    box.serve(cpu_capacity=CAPACITY)
    with engines.connected(processes, box.daemon.address):
        yield processes


@pytest.fixture
def llama(box, workers):
    workers[0](engines.save_model, box.folder / "llama")
    return box.folder / "llama"


def transformers_tokens(source, prompts=((1, 5, 9, 200), (7, 300)), adapter=None):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    if adapter:
        model.load_adapter(str(adapter))
    options = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": None}
    return [model.generate(torch.tensor([each]), **options)[0, -8:].tolist() for each in prompts]


def start(worker, folder, **options):
    return worker(lambda: engines.start(folder, **options))


def shared_fraction():
    """How much of the parameters is in shared memory, which becomes read-only as on a GPU."""
    sizes = {each.data_ptr(): each.nbytes for each in engines.model().parameters()}
    shared = 0
    for first, end in re.findall(
        r"^(\w+)-(\w+) .*/memfd:", Path("/proc/self/maps").read_text(), re.M
    ):
        span = range(int(first, 16), int(end, 16))
        if inside := sum(size for address, size in sizes.items() if address in span):
            place = ctypes.c_void_p(span.start), ctypes.c_size_t(len(span))
            assert ctypes.CDLL(None).mprotect(*place, mmap.PROT_READ) == 0
            shared += inside
    return shared / sum(sizes.values())


def test_smollm_gives_transformers_tokens_cold_attached_and_after_a_failed_wake(box, workers):
    def run_example():
        exec(example, names := {})
        return names["llm"]

    def encode():
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
        return tokenizer(["The capital of France is", "One, two, three,"])["input_ids"]

    page = (Path(__file__).parents[2] / "docs/vllm.md").read_text()
    (example,) = re.findall(r"^```python vllm\n(.*?)^```", page, re.M | re.S)
    first, second = workers
    prompts = second(encode)
    expected = second(transformers_tokens, SMOLLM, prompts)

    assert "Loaded and shared" in first(engines.adopt, run_example)
    assert first(engines.generate, prompts) == expected
    (buffer,), used = box.client().list_buffers(), box.used()
    assert "Attached" in start(second, SMOLLM, enable_sleep_mode=True, max_model_len=64)
    assert second(shared_fraction) > 0.99 and box.used() == used

    first(lambda: engines.llm().sleep())
    assert buffer.state == "resident" and second(engines.generate, prompts) == expected
    second(lambda: engines.llm().sleep(level=2))
    assert buffer.state == "disk" and box.used() == 0

    neighbour = box.worker()
    neighbour(lambda: hold("block", ml.alloc(CAPACITY // 2, "cpu")))
    with pytest.raises(ml.OutOfMemoryError):
        second(lambda: engines.llm().wake_up())
    assert second(lambda: engines.llm().llm_engine.is_sleeping())
    neighbour(drop)
    second(lambda: engines.llm().wake_up())
    second(lambda: engines.llm().collective_rpc("reload_weights"))
    assert second(engines.generate, prompts) == expected


def test_a_restart_attaches_until_the_checkpoint_changes(box, workers, llama):
    first, second = workers
    old = first(transformers_tokens, llama)
    assert "Loaded and shared" in start(first, llama)
    assert "Attached" in start(first, llama, enable_sleep_mode=True)
    assert first(engines.generate) == old
    one_copy = box.used()
    first(lambda: engines.llm().sleep())

    second(engines.save_model, llama, 1)  # The same sizes and headers.
    assert "Loaded and shared" in start(second, llama)
    assert second(engines.generate) == second(transformers_tokens, llama) != old
    assert len(box.client().list_buffers()) == 1

    first(lambda: engines.llm().wake_up())
    with pytest.raises(ml.PermissionDeniedError, match="restart it on the new checkpoint"):
        first(lambda: engines.llm().collective_rpc("reload_weights"))
    assert first(engines.generate) == old
    first(engines.stop)
    box.wait_for_used(one_copy)


def test_other_settings_get_other_weights(box, workers, llama):
    first, second = workers
    start(first, llama)
    assert "Loaded and shared" in start(second, llama, dtype="bfloat16")
    assert len(box.client().list_buffers()) == 2
    assert "Loaded and shared" in start(second, llama, hf_overrides={"rms_norm_eps": 0.5})


def test_updates_in_place_are_refused_and_the_engine_keeps_serving(workers, llama):
    def check():
        import torch

        worker, expected = engines.worker(), engines.generate()
        assert shared_fraction() > 0.99
        weights = [("lm_head.weight", torch.zeros(512, 256))]
        for update in (
            lambda: worker.reload_weights(weights),
            lambda: worker.reload_weights(weights, is_checkpoint_format=False),
            lambda: worker.reload_weights(weights_path=str(llama)),
            lambda: engines.model().load_weights(weights),
            worker.reset_weights,
        ):
            with pytest.raises(ml.PermissionDeniedError, match="cannot be changed in place"):
                update()
        assert engines.generate() == expected

    start(workers[0], llama)
    workers[0](check)


def test_a_lora_adapter_leaves_the_shared_weights_alone(box, workers, llama):
    adapter = box.folder / "adapter"

    def save_adapter():
        import peft
        import transformers

        config = peft.LoraConfig(
            target_modules="all-linear", init_lora_weights=False, lora_alpha=64
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(llama)
        peft.get_peft_model(model, config).save_pretrained(adapter)

    def generate():
        from vllm.lora.request import LoRARequest

        return engines.generate(lora_request=LoRARequest("adapter", 1, str(adapter)))

    worker = workers[0]
    worker(save_adapter)
    plain = worker(transformers_tokens, llama)
    adapted = worker(lambda: transformers_tokens(llama, adapter=adapter))
    assert "Loaded and shared" in start(worker, llama, enable_lora=True)
    assert worker(shared_fraction) > 0.99
    assert worker(generate) == adapted != plain == worker(engines.generate)


def test_an_engine_for_weight_transfer_has_its_own_weights_and_can_change_them(box, workers, llama):
    worker, newer = workers[0], box.folder / "newer"
    log = start(worker, llama, weight_transfer_config={"backend": "ipc"})
    assert "without sharing it: weight transfer" in log and not box.client().list_buffers()
    worker(engines.save_model, newer, 1)
    worker(lambda: engines.worker().reload_weights(weights_path=str(newer)))
    assert worker(engines.generate) == worker(transformers_tokens, newer)


@pytest.mark.parametrize("reason", ["pre-processed weights", "in place", "neither a parameter"])
def test_a_model_that_cannot_be_rebuilt_loads_as_usual(box, workers, llama, reason):
    def start_unusual():
        import torch
        from vllm.model_executor.layers.linear import UnquantizedLinearMethod
        from vllm.model_executor.models.llama import LlamaForCausalLM, LlamaMLP

        def write(model):
            model.lm_head.weight.data[1:].mul_(1)

        def construct(layer, *arguments, original=LlamaMLP.__init__, **options):
            original(layer, *arguments, **options)
            layer.table = torch.ones(4)

        change = {
            "pre-processed weights": (
                UnquantizedLinearMethod,
                "supports_pre_processed_weights",
                False,
            ),
            "in place": (LlamaForCausalLM, "process_weights_after_loading", write),
            "neither a parameter": (LlamaMLP, "__init__", construct),
        }[reason]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*change, raising=False)
            return engines.start(llama)

    worker = workers[0]
    assert re.search(f"without sharing it: .*{reason}", worker(start_unusual))
    assert worker(engines.generate) == worker(transformers_tokens, llama)
    assert not box.client().list_buffers()


def test_the_back_end_moves_each_tag_as_vllm_expects(box, workers):
    def build():
        from vllm.device_allocator.sleep_mode_backend import SleepModeBackendFactory
        from vllm.plugins import load_general_plugins

        from memlease._vllm import sleep

        load_general_plugins()
        for tag in tags:
            with sleep.region(tag, "cpu"):
                hold(tag, fill(ml.empty(8 * MiB, "uint8", "cpu")))
        hold("back end", SleepModeBackendFactory.get_backend_class("memlease")())

    def call(method, *arguments):
        worker(lambda: getattr(held("back end"), method)(*arguments))

    def awake():
        return worker(lambda: {tag for tag in tags if ml.region(f"vllm/{tag}").state == "awake"})

    worker, neighbour, tags = (
        workers[0],
        box.worker(),
        {"weights", "runtime", "kv_cache", "workspace"},
    )
    worker(build)
    call("discard", ("kv_cache",))
    assert awake() == tags - {"kv_cache"}
    call("suspend")
    assert box.used() == 0

    neighbour(lambda: hold("block", ml.alloc(CAPACITY - 28 * MiB, "cpu")))
    with pytest.raises(ml.OutOfMemoryError):
        call("resume")
    assert not awake()
    call("resume", ["weights"])
    assert awake() == tags - {"kv_cache"}
    neighbour(drop)
    call("resume", ["kv_cache"])
    assert worker(lambda: {tag for tag in tags if has_pattern(held(tag))}) == {"weights", "runtime"}


def test_another_release_of_vllm_is_named_and_left_alone(workers):
    def register():
        import importlib.metadata

        import vllm
        from vllm.device_allocator.sleep_mode_backend import SleepModeBackendFactory
        from vllm.model_executor import model_loader

        (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="memlease")
        with pytest.MonkeyPatch.context() as patch, engines.logged() as lines:
            patch.setattr(vllm, "__version__", "0.37.0")
            patch.setattr(model_loader, "_LOAD_FORMAT_TO_MODEL_LOADER", formats := {})
            patch.setattr(SleepModeBackendFactory, "_registry", back_ends := {})
            entry.load()()
        return lines, formats | back_ends

    (line,), registered = workers[0](register)
    assert "supports vLLM 0.36, not 0.37.0" in line and not registered
