"""`ml.huggingface.install()` on a GPU. Only the tests marked `real_gpu` run a kernel."""

import contextlib
import logging.handlers

import pytest

import memlease as ml
from harness import MiB, scratch_directory
from harness.inside import held, hold, start_afresh
from harness.pretrained import facts, llama, logits, lora, save_llama, step, unet
from harness.worker import Worker

pytestmark = pytest.mark.torch_cuda

SIZES = {"vocab_size": 1 << 18}  # The model takes a little over 32 MiB.
NO_DOWNLOADS = {"USE_HUB_KERNELS": "0"}  # transformers would fetch kernels for a GPU.


@pytest.fixture(scope="module")
def installed(pool, pytestconfig):
    """Two workers that are this file's own, since `install` cannot be undone, and a model."""

    def install():
        ml.huggingface.install()
        llama()

    with scratch_directory() as folder, contextlib.ExitStack() as stack:
        order = {} if pytestconfig.getoption("--real-gpu") else {"CUDA_VISIBLE_DEVICES": "0,1,3,2"}
        workers = [Worker(pool.env | NO_DOWNLOADS | env).start(install) for env in ({}, order)]
        for worker in workers:
            stack.callback(worker.kill)
        for worker in workers:
            worker.result()
        yield *workers, workers[0](lambda: save_llama(folder / "model", sizes=SIZES))


@pytest.fixture
def two(box, installed):
    box.serve(cpu_capacity=256 * MiB, gpu_capacity=256 * MiB)
    address = box.daemon.address
    for worker in installed[:2]:
        worker(lambda: ml.connect(address) and None)
    yield installed
    for worker in installed[:2]:
        worker(start_afresh)


def loaded(folder, **options):
    import transformers as tf

    return tf.AutoModelForCausalLM.from_pretrained(folder, **options)


def plain():
    return llama(**SIZES).cuda()


def inside_another_module(folder):
    import torch

    return torch.nn.Sequential(loaded(folder)).cuda()[0]


def sentence_transformer(folder):
    import tokenizers
    import transformers as tf
    from sentence_transformers import SentenceTransformer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a").save_pretrained(folder)
    model = SentenceTransformer(str(folder), device="cuda")
    return next(each for each in model.modules() if isinstance(each, tf.PreTrainedModel))


WAYS = {
    "device_map": lambda folder: loaded(folder, device_map="cuda"),
    "to": lambda folder: loaded(folder).to("cuda").to("cuda:0"),
    "parent": inside_another_module,
    "sentence_transformers": sentence_transformer,
}


def copies_on_gpus():
    return [each.version for each in ml.list_buffers() if each.device != "cpu"]


@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_a_gpu_ends_with_one_copy_there(box, two, way):
    *workers, folder = two

    def program():
        import torch

        before = torch.cuda.memory_allocated()
        hold("model", model := WAYS[way](folder))
        assert torch.cuda.memory_allocated() - before < MiB
        if model is not model.base_model:
            assert model.lm_head.weight is model.model.embed_tokens.weight
        return facts(model.base_model), copies_on_gpus()

    first, second = (worker(program) for worker in workers)
    assert first == second and len(first[1]) == 1
    assert 32 * MiB < box.used("gpu0") <= 34 * MiB
    assert first[0][0] == workers[0](lambda: facts(plain().base_model)[0])


@pytest.mark.standin
@pytest.mark.parametrize("way", ["device_map", "to"])
def test_the_first_load_peaks_at_one_copy(box, two, way):
    worker, _, folder = two
    worker(lambda: __import__("torch").cuda.empty_cache())
    before = box.gpus.used_bytes(0)
    with box.gpus.stall("cuMemMap", pid=worker.pid) as filling:  # The shared copy exists by then.
        worker.start(lambda: WAYS[way](folder) and None)
        filling.wait_until_entered()
        peak = box.gpus.used_bytes(0) - before
    worker.result()
    assert 32 * MiB < peak <= 1.1 * 32 * MiB


@pytest.mark.standin
def test_a_model_on_two_gpus(box, two):
    *workers, folder = two
    device_map = {"model.layers": 1, "model.embed_tokens": 0, "lm_head": 0}
    device_map |= {"model.norm": 0, "model.rotary_emb": 0}
    for worker in workers:
        worker(lambda: hold("model", loaded(folder, device_map=device_map)))
    assert (box.used("gpu0"), box.used("gpu1")) == (34 * MiB, 2 * MiB)
    assert worker(lambda: facts(held("model").cpu()) == facts(llama(**SIZES)))


@pytest.mark.standin
@pytest.mark.parametrize("options", [{}, {"device_map": "cuda"}], ids=["to", "device_map"])
def test_a_diffusers_pipeline(box, two, options):
    def program(folder):
        import diffusers
        import torch

        model, before = unet(), torch.cuda.memory_allocated()
        if not folder.exists():
            diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).save_pretrained(folder)
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, **options).to("cuda")
        assert torch.cuda.memory_allocated() == before
        assert facts(pipeline.unet) == facts(model.cuda())
        return copies_on_gpus()

    first, second = (worker(program, box.folder / "pipeline") for worker in two[:2])
    assert first == second and len(first) == 1


def test_weights_that_were_changed_on_the_host_reach_the_gpu_as_they_are(two):
    worker, _, folder = two

    def program():
        hold("unchanged", loaded(folder).cuda())
        logging.getLogger("memlease").addHandler(log := logging.handlers.BufferingHandler(9))
        ours, theirs = (lora(each).merge_and_unload() for each in (loaded(folder), llama(**SIZES)))
        assert facts(ours.cuda())[0] == facts(theirs.cuda())[0]
        return [record.getMessage() for record in log.buffer], copies_on_gpus()

    (line,), copies = worker(program)
    assert "its weights were changed" in line and len(copies) == 1


@pytest.mark.parametrize("way", ["device_map", "to"])
def test_a_write_changes_only_the_writers_weights(two, way):
    writer, reader, folder = two

    def write():
        import torch

        model = WAYS[way](folder)
        model.model.norm.weight.data.copy_(torch.full((32,), 7.0))
        return model.model.norm.weight.tolist()

    reader(lambda: hold("model", WAYS[way](folder)))
    assert writer(write) == [7] * 32
    assert reader(lambda: facts(held("model")) == facts(plain()))


@pytest.mark.standin
def test_a_gpu_is_known_by_its_identity_and_not_by_its_number(two):
    first, with_two_swapped, folder = two

    def program(device):
        return str(loaded(folder, device_map=device).device), len(copies_on_gpus())

    assert first(program, "cuda:2") == ("cuda:2", 1)
    assert with_two_swapped(program, "cuda:3") == ("cuda:3", 1)
    assert with_two_swapped(program, "cuda:2") == ("cuda:2", 2)


def merge_without_kernels(model):
    import peft
    import torch

    adapted = lora(model)
    for layer in adapted.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.get_delta_weight = lambda _: torch.ones(32, 32).cuda()
    adapted.merge_and_unload()


def step_without_kernels(model):
    import torch

    model.model.norm.weight.grad = torch.ones(32).cuda()
    torch.optim.SGD(model.parameters()).step()


@pytest.mark.standin
@pytest.mark.parametrize("change", [merge_without_kernels, step_without_kernels])
def test_merging_and_training_first_make_a_private_copy(two, change):
    writer, reader, folder = two

    def write_as_a_kernel_would():
        import torch

        change(model := loaded(folder).cuda())
        with torch._C.DisableTorchFunctionSubclass():
            return model.model.norm.weight.data.copy_(torch.zeros(32)).cpu().tolist()

    reader(lambda: hold("model", loaded(folder).cuda()))
    assert writer(write_as_a_kernel_would) == [0] * 32
    assert reader(lambda: held("model").model.norm.weight.tolist()) == [1] * 32


@pytest.mark.real_gpu
@pytest.mark.parametrize("way", ["device_map", "to"])
def test_outputs_training_and_merging_are_those_of_a_plain_model(two, way):
    writer, reader, folder = two

    def results(load):
        model = load()
        tokens = model.generate(model.dummy_inputs["input_ids"].cuda()).tolist()
        changed = lora(load()).merge_and_unload(), step(load())
        return tokens, logits(model), *map(logits, changed)

    reader(lambda: hold("model", WAYS[way](folder)))
    expected = writer(results, plain)
    assert writer(results, lambda: WAYS[way](folder)) == expected
    assert len(set(expected[1:])) == 3
    assert reader(lambda: logits(held("model"))) == expected[1]
