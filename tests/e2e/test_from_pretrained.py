"""`ml.huggingface.install()` on the host, against plain loads of the same files.

It cannot be undone, so each program runs in a fork of a worker that has done the imports.
"""

import logging.handlers
import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import cloudpickle
import pytest

import memlease as ml
from harness.daemon import MEMLEASE
from harness.pretrained import (
    facts,
    is_shared,
    llama,
    logits,
    lora,
    run_pickled,
    save_llama,
    step,
    unet,
)

pytestmark = pytest.mark.pytorch


def in_fork(program, address):
    import diffusers.models.unets.unet_2d
    import peft  # noqa: F401
    import sentence_transformers  # noqa: F401
    import transformers.models.llama.modeling_llama

    transformers.logging.disable_progress_bar()
    diffusers.logging.disable_progress_bar()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(run_pickled, cloudpickle.dumps(program), address).result()


class Programs:
    def __init__(self, box):
        self._box, self._worker = box, box.worker()

    def plain(self, program):
        return self._worker(in_fork, program, None)[0]

    def logged(self, program):
        return self._worker(in_fork, program, self._box.daemon.address)

    def sharing(self, program):
        result, lines = self.logged(program)
        assert lines == []
        return result

    def copies(self):
        return {each.name: each.version for each in self._box.client().list_buffers()}


@pytest.fixture
def programs(box):
    return Programs(box)


def sharded_llama(folder):
    import transformers as tf

    if not folder.exists():
        save_llama(folder, max_shard_size="100KB")
        assert len(list(folder.glob("*.safetensors"))) > 2
    model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokens = model.generate(model.dummy_inputs["input_ids"]).tolist()
    assert len(tokens[0]) == 5 + 7
    return model, (tokens, logits(model), model.generation_config.to_dict())


def tied_weights_stored_twice_in_a_pickle(folder):
    import torch
    import transformers as tf

    if not folder.exists():
        (model := llama()).config.save_pretrained(folder)
        twice = {key: each.clone() for key, each in model.state_dict().items()}
        torch.save(twice, folder / "pytorch_model.bin")
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    return model, logits(model)


def experts_that_are_fused_and_saved_apart_again(folder):
    import safetensors
    import transformers as tf

    if not folder.exists():
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 8}
        config = tf.MixtralConfig(vocab_size=64, num_hidden_layers=1, **sizes)
        tf.MixtralForCausalLM(config).save_pretrained(folder)
    model, info = tf.MixtralForCausalLM.from_pretrained(folder, output_loading_info=True)
    model.save_pretrained(folder.parent / "saved")
    saved = dict(safetensors.deserialize((folder.parent / "saved/model.safetensors").read_bytes()))
    assert any(".experts.7." in key for key in saved)
    return model, (logits(model), info, saved)


def t5_with_some_layers_kept_in_float32(folder):
    import transformers as tf

    if not folder.exists():
        config = tf.T5Config(vocab_size=64, d_model=16, d_ff=16, num_layers=1)
        tf.T5ForConditionalGeneration(config).save_pretrained(folder)
    model = tf.T5ForConditionalGeneration.from_pretrained(folder, dtype="float16")
    assert len({each.dtype for each in model.parameters()}) == 2
    return model, model(**model.dummy_inputs).logits.tolist()


def a_new_head(folder):
    import torch
    import transformers as tf

    if not folder.exists():
        save_llama(folder)
    torch.manual_seed(3)
    model = tf.AutoModelForTokenClassification.from_pretrained(folder, num_labels=3)
    assert not is_shared(model.score.weight)
    return model.model, (logits(model), torch.rand(1).item())


def a_constructor_that_draws_random_numbers_on_the_host(folder):
    import torch
    import transformers as tf

    class Noisy(tf.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.noise = torch.nn.init.normal_(torch.zeros(4, device="cpu")).tolist()

    if not folder.exists():
        save_llama(folder)
    torch.manual_seed(3)
    model = Noisy.from_pretrained(folder)
    assert all(model.noise)
    return model, (model.noise, torch.rand(1).item())


def an_adapters_folder(folder):
    import transformers as tf

    if not folder.exists():
        base = tf.AutoModelForCausalLM.from_pretrained(save_llama(folder.parent / "base"))
        lora(base).save_pretrained(folder)
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    assert logits(model) != logits(llama())
    return model.model.layers[0].mlp, (logits(model), facts(model))


def converted_after_changes_that_leave_the_weights_alone(folder):
    import torch
    import transformers as tf

    if not folder.exists():
        save_llama(folder)
    model = tf.AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.register_forward_hook(lambda module, inputs, output: output * 2)
    norm, adapted = model.model.norm.weight, lora(model)
    assert adapted.to("cpu").to(torch.bfloat16) is adapted and model.model.norm.weight is norm
    return model.model.layers[0].mlp, (logits(adapted), facts(adapted))


def a_pipeline(folder, **saving):
    import diffusers
    import torch

    if not folder.exists():
        pipeline = diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler())
        pipeline.save_pretrained(folder, **saving)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, torch_dtype=torch.float64)
    pipeline.set_progress_bar_config(disable=True)
    with torch.no_grad():
        output = pipeline.unet(torch.ones(1, 3, 8, 8, dtype=torch.float64), 5).sample
    return pipeline.unet, output.tolist()


def a_sharded_pipeline(folder):
    return a_pipeline(folder, max_shard_size="200KB")


def a_file_whose_tensors_are_unaligned(folder):
    if not folder.exists():
        file = save_llama(folder) / "model.safetensors"
        data = file.read_bytes()
        end = 8 + int.from_bytes(data[:8], "little")
        header = data[8:end] + b" " * ((19 - end) % 64)  # As in GPT-2's own file.
        file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    model = loaded(folder)
    assert {each.data_ptr() % 64 for each in model.parameters()} == {19}
    return model, logits(model)


def sentences(folder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    return model, model.encode(["One copy.", "Many workers."]).tolist()


LOADS = [
    sharded_llama,
    tied_weights_stored_twice_in_a_pickle,
    experts_that_are_fused_and_saved_apart_again,
    t5_with_some_layers_kept_in_float32,
    a_new_head,
    a_constructor_that_draws_random_numbers_on_the_host,
    an_adapters_folder,
    converted_after_changes_that_leave_the_weights_alone,
    a_pipeline,
    a_sharded_pipeline,
    a_file_whose_tensors_are_unaligned,
    sentences,
]


@pytest.mark.parametrize("load", LOADS)
def test_the_first_process_and_a_later_one_get_what_a_plain_load_gives(box, programs, load):
    folder = box.folder / "model"

    def program():
        model, outputs = load(folder)
        return set(map(is_shared, model.parameters())), (facts(model), outputs)

    shared, expected = programs.plain(program)
    assert shared == {False}
    assert programs.sharing(program) == ({True}, expected)
    copies = programs.copies()
    assert programs.sharing(program) == ({True}, expected)
    assert programs.copies() == copies


def loaded(source, **options):
    import transformers as tf

    return tf.AutoModelForCausalLM.from_pretrained(source, **options)


def test_new_files_are_loaded_and_every_copy_of_the_old_ones_is_deleted(box, programs):
    folder, other = box.folder / "model", box.folder / "other"

    def program():
        save_llama(folder), save_llama(other)
        old, *_ = loaded(folder), loaded(folder, dtype="bfloat16"), loaded(folder).half()
        loaded(other), loaded(folder, use_cache=False)
        assert len(ml.list_buffers()) == 4

        # In place, with the same size and the same time of modification.
        file = folder / "model.safetensors"
        before, new = file.stat(), save_llama(box_folder / "new", seed=1)
        file.write_bytes((new / file.name).read_bytes())
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert logits(loaded(folder)) == logits(llama(1)) != logits(old) == logits(llama())
        return sorted(each.name.split("/")[1] for each in ml.list_buffers())

    box_folder = box.folder
    assert programs.sharing(program) == ["model", "other"]


def test_the_copies_of_a_removed_folder_go_when_another_model_is_stored(box, programs):
    def program():
        big = {"vocab_size": 1 << 15}
        gone, kept, new = (save_llama(folder / each, sizes=big) for each in ("gone", "kept", "new"))
        held, *_ = loaded(gone), loaded(gone).bfloat16(), loaded(kept)
        shutil.rmtree(gone)
        loaded(new)
        assert logits(held) == logits(llama(**big))
        return sorted(each.name.split("/")[1] for each in ml.list_buffers())

    folder = box.folder
    assert programs.sharing(program) == ["kept", "new"]


def test_a_branch_that_moves_supersedes_its_copy_but_not_a_pinned_commits(box, programs):
    cache = box.folder / "cache"

    def program():
        repository, commits = cache / "models--us--tiny", [digit * 40 for digit in "012"]
        for seed, commit in enumerate(commits):
            save_llama(repository / "snapshots" / commit, seed)
        (repository / "refs").mkdir()
        load = partial(loaded, "us/tiny", cache_dir=cache, local_files_only=True)
        for seed in 1, 2:
            (repository / "refs/main").write_text(commits[seed])
            assert logits(load()) == logits(llama(seed))
            assert logits(load(revision=commits[0])) == logits(llama(0))
            yield {each.version for each in ml.list_buffers()}

    before, after = programs.sharing(lambda: list(program()))
    assert (len(before), len(after), len(before & after)) == (2, 2, 1)


def test_training_and_merging_change_no_other_processs_weights(box, programs):
    folder = box.folder / "model"

    def program():
        merged, trained = lora(loaded(folder)).merge_and_unload(), step(loaded(folder))
        return logits(merged), logits(trained), logits(loaded(folder))

    programs.plain(lambda: save_llama(folder))
    expected = programs.plain(program)
    assert len(set(expected)) == 3
    assert programs.sharing(program) == programs.sharing(program) == expected


def merged_and_then_converted(folder):
    loaded(folder).bfloat16()
    return lora(loaded(folder)).merge_and_unload().bfloat16()


def quantised(folder):
    import transformers as tf
    from torchao.quantization import Int8WeightOnlyConfig

    return loaded(folder, quantization_config=tf.TorchAoConfig(Int8WeightOnlyConfig()))


def offloaded(folder):
    device_map = {"model.embed_tokens": "cpu", "lm_head": "cpu", "model.layers": "disk"}
    device_map |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}
    return loaded(folder, device_map=device_map, offload_folder=folder.parent / "offloaded")


def from_a_state_dict(folder):
    model = llama(5)
    return type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())


def a_distributed_checkpoint(folder):
    import torch.distributed.checkpoint as dcp

    (model := llama()).config.save_pretrained(other := folder.parent / "distributed")
    writer = dcp.HuggingFaceStorageWriter(str(other), save_distributed=True)
    dcp.save({key: each.clone() for key, each in model.state_dict().items()}, storage_writer=writer)
    return loaded(other)


REASONS = {
    a_distributed_checkpoint: "it is a distributed checkpoint",
    merged_and_then_converted: "its weights were changed",
    quantised: "it is quantised",
    offloaded: "its device map offloads",
    from_a_state_dict: "its weights come from a state dict",
}


@pytest.mark.parametrize("load", REASONS)
def test_what_cannot_be_shared_loads_as_usual_and_a_line_says_why(box, programs, load):
    folder = box.folder / "model"
    expected = programs.plain(lambda: logits(load(save_llama(folder))))
    result, (line,) = programs.logged(lambda: logits(load(folder)))
    assert result == expected and f"LlamaForCausalLM is not shared, because {REASONS[load]}" in line


def test_a_load_without_data_stores_nothing_for_later_processes(box, programs):
    def peek():
        import accelerate

        with accelerate.init_empty_weights():
            return loaded(folder, use_kernels=False).device.type

    folder = box.folder / "model"
    programs.plain(lambda: save_llama(folder))
    device, (line,) = programs.logged(peek)
    assert device == "meta" and "loaded without data" in line and not programs.copies()


def test_diffusers_other_loaders_work_as_usual_and_a_line_says_why(box, programs):
    def program():
        import diffusers

        (model := diffusers.AutoencoderKL()).save_pretrained(folder)
        file = folder / "diffusion_pytorch_model.safetensors"
        again = diffusers.AutoencoderKL.from_single_file(str(file), config=str(folder))
        assert facts(again) == facts(model.eval())
        with pytest.raises(OSError, match="no file named"):
            diffusers.AutoencoderKL.from_pretrained(folder, use_flashpack=True)

    folder = box.folder / "model"
    _, (single, packed) = programs.logged(program)
    assert "AutoencoderKL is not shared, because from_single_file" in single
    assert "AutoencoderKL is not shared, because it is in FlashPack's format" in packed


@pytest.mark.parametrize("load", [sharded_llama, a_pipeline])
def test_a_daemon_without_room_leaves_a_plain_load(box, load):
    box.serve(cpu_capacity="64KiB")
    programs, folder = Programs(box), box.folder / "model"
    result, (line,) = programs.logged(lambda: load(folder)[1])
    assert result == programs.plain(lambda: load(folder)[1])
    assert "the daemon cannot provide it" in line


def test_a_damaged_file_raises_the_librarys_own_error(box, programs):
    def program():
        import safetensors

        (save_llama(folder) / "model.safetensors").write_bytes(b"damaged")
        with pytest.raises(safetensors.SafetensorError):
            loaded(folder)
        return len(ml.list_buffers())

    folder = box.folder / "model"
    assert programs.sharing(program) == 0


def test_an_unknown_release_is_reported_and_left_alone(box, programs):
    def program():
        import transformers.modeling_utils

        sys.modules["transformers"].__version__ = "6.0.0"
        before = dict(vars(transformers.PreTrainedModel))
        logging.getLogger("memlease").addHandler(log := logging.handlers.BufferingHandler(9))
        ml.huggingface.install()
        assert vars(transformers.PreTrainedModel) == before
        return [record.getMessage() for record in log.buffer]

    (line,) = programs.plain(program)
    assert "transformers 6.0.0 are not shared" in line


def test_more_models_than_fit_are_swapped_though_the_process_holds_them(box):
    box.serve(cpu_capacity="20MiB")
    folder = box.folder

    def program():
        big = {"vocab_size": 1 << 16}  # Each takes a little over 8 MiB, and then 4 MiB.
        folders = [save_llama(folder / f"m{seed}", seed, sizes=big) for seed in range(4)]
        models = [loaded(each) for each in folders] + [loaded(folders[0]).bfloat16()]
        plain = [llama(seed, **big) for seed in range(4)] + [llama(0, **big).bfloat16()]
        return [logits(a) == logits(b) for a, b in zip(models * 2, plain * 2, strict=True)]

    assert Programs(box).sharing(program) == [True] * 10


def test_the_first_load_of_a_real_model_needs_room_for_one_copy(box, distilgpt2):
    def program():
        ml.torch.install("cpu")  # The daemon then limits the loaded tensors too.
        model = loaded(distilgpt2, dtype="bfloat16")
        assert all(map(is_shared, model.parameters()))
        return sum(each.nbytes for each in model.parameters())

    size = 81_912_576 * 2
    box.serve(cpu_capacity=int(1.1 * size))
    assert Programs(box).sharing(program) == size


def test_run_shares_the_models_of_a_program_that_knows_nothing_of_it(box, programs):
    script = """if True:
        import sys
        assert not {"torch", "transformers", "diffusers", "memlease"} & set(sys.modules)
        from transformers import AutoModelForCausalLM
        from harness.pretrained import is_shared, logits
        model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
        print(all(map(is_shared, model.parameters())), "diffusers" in sys.modules, logits(model))
    """
    folder = box.folder / "model"
    expected = programs.sharing(lambda: logits(loaded(save_llama(folder))))
    copies = programs.copies()
    command = [*MEMLEASE, "run", "--share-models", "--", sys.executable, "-c", script, folder]
    env = box.env(OMP_NUM_THREADS="1")  # The number of threads changes how sums are rounded.
    output = subprocess.check_output(command, env=env, cwd=Path(__file__).parents[1])
    assert output.decode().split() == ["True", "False", expected]
    assert programs.copies() == copies
