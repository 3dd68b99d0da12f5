"""`ml.torch.shared_model`, on the host."""

import sys

import cloudpickle
import pytest

import memlease as ml
from harness import MiB, wait_until
from harness.inside import held, hold

pytestmark = pytest.mark.pytorch

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Workers cannot import this file.


def small(width=8):
    """Has one of each thing that a state dict loses or that changes an output."""
    import torch
    from torch import nn

    class Small(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, width, 3)
            self.norm = nn.BatchNorm2d(width)
            self.first, self.second = nn.Linear(width, width), nn.Linear(width, width, bias=False)
            self.second.weight = self.first.weight
            self.again = self.first
            self.dropout = nn.Dropout()
            self.register_buffer("scale", torch.rand(width), persistent=False)
            self.shift = torch.rand(width)

        def forward(self, images):
            features = self.norm(self.conv(images)).mean((2, 3))
            return self.dropout(self.second(self.again(features)) * self.scale + self.shift)

    return Small()


def load():
    import torch

    torch.manual_seed(0)
    model = small().to(memory_format=torch.channels_last)
    model.norm.running_mean.normal_()
    model.conv.requires_grad_(False)
    return model.eval()


def output(model):
    import torch

    images = torch.rand(2, 3, 9, 9, generator=torch.Generator().manual_seed(1))
    return model(images).detach().numpy().tobytes()


def never():
    raise AssertionError("the model was loaded again")


def test_the_first_caller_loads_and_the_others_wait_and_attach(box, transport):
    first, second = box.worker(), box.worker()
    loading, go = box.folder / "loading", box.folder / "go"

    def load_slowly():
        loading.touch()
        wait_until(go.exists)
        return load()

    second.start(lambda: ml.torch and None)
    first.start(lambda: output(ml.torch.shared_model("small", load_slowly, small)))
    second.result()
    wait_until(loading.exists)
    before = box.daemon.stats()["requestCount"]
    second.start(lambda: output(ml.torch.shared_model("small", never, small)))
    wait_until(lambda: box.daemon.stats()["requestCount"] > before)
    go.touch()
    assert first.result() == second.result() == first(lambda: output(load()))


def test_a_shared_model_is_like_the_loaded_one_in_all_but_its_memory(box):
    def facts(model):
        tensors = [*model.named_parameters(), *model.named_buffers(), ("shift", model.shift)]
        return (
            [(k, type(t), t.dtype, t.stride(), t.requires_grad, t.tolist()) for k, t in tensors],
            [module.training for module in model.modules()],
            list(model.state_dict()),
        )

    def partly_training():
        model = load()
        model.dropout.train()
        return model

    def check():
        model = ml.torch.shared_model("small", partly_training, small)
        assert facts(model) == facts(partly_training())
        assert model.second.weight is model.first.weight
        assert model.conv.weight.stride() == (27, 1, 9, 3)

    box.worker()(check)


def test_parameters_that_only_share_memory_stay_two_parameters(box):
    def two():
        import torch

        weight = torch.rand(3, 4)
        return torch.nn.ParameterList(
            torch.nn.Parameter(data, grad)
            for data, grad in [(weight, True), (weight, False), (weight.T, True)]
        )

    def check():
        model = ml.torch.shared_model("two", two, two)
        assert len({each.data_ptr() for each in model}) == 1
        return [(tuple(each.shape), each.requires_grad) for each in model.parameters()]

    assert box.worker()(check) == [((3, 4), True), ((3, 4), False), ((4, 3), True)]


def test_a_recurrent_model_runs_on_the_shared_weights(box):
    def check():
        import torch

        loaded, steps = torch.nn.LSTM(3, 4), torch.rand(5, 3)
        model = ml.torch.shared_model("lstm", lambda: loaded, lambda: torch.nn.LSTM(3, 4))
        return torch.equal(model(steps)[0], loaded(steps)[0])

    assert box.worker()(check)


def test_tensors_that_only_the_loaded_model_has_arrive_too(box):
    def skeleton():
        import torch

        model = torch.nn.Linear(2, 2)
        model.register_buffer("cache", None, persistent=False)
        model.table = None
        return model

    def warmed_up():
        import torch

        model = skeleton()
        model.cache, model.table = torch.ones(2), torch.ones(3)
        return model

    def check():
        model = ml.torch.shared_model("warm", warmed_up, skeleton)
        return dict(model.named_buffers())["cache"].tolist(), model.table.tolist()

    assert box.worker()(check) == ([1] * 2, [1] * 3)


def test_training_one_copy_changes_no_other(box):
    def check():
        import torch

        trained, other = (ml.torch.shared_model("small", load, small) for _ in range(2))
        trained.train()(torch.rand(2, 3, 9, 9)).sum().backward()
        torch.optim.SGD(trained.parameters(), lr=1).step()
        assert output(trained.eval()) != output(other) == output(load())

    box.worker()(check)


def test_a_skeleton_that_does_not_match_is_refused_by_name(box):
    def changed(**modules):
        model = small()
        for key, module in modules.items():
            setattr(model, key, module)
        return model

    def check():
        from torch import nn

        ml.torch.shared_model("small", load, small)
        for skeleton, text in [
            (lambda: small(width=4), "'conv.weight' has another shape"),
            (lambda: changed(extra=nn.Linear(1, 1)), "'extra.bias' is in only one"),
            (lambda: changed(norm=nn.Identity()), "'norm.bias' is in only one"),
            (lambda: changed(conv=nn.Conv2d(3, 8, 3, bias=False)), "'conv.bias' is in only one"),
        ]:
            with pytest.raises(ValueError, match=text):
                ml.torch.shared_model("small", never, skeleton)

    box.worker()(check)


def test_a_bad_load_publishes_nothing_and_another_buffer_is_not_a_model(box):
    def check():
        with pytest.raises(TypeError, match="Module"):
            ml.torch.shared_model("small", dict, small)
        with pytest.raises(ValueError, match="meta device"):
            ml.torch.shared_model("small", lambda: small().to("meta"), small)
        assert ml.list_buffers() == []
        ml.put("small", b"bytes")
        with pytest.raises(ValueError, match="not made by shared_model"):
            ml.torch.shared_model("small", load, small)

    box.worker()(check)


@pytest.mark.timeout(600)
def test_a_hugging_face_model_that_is_shared_is_bit_identical(box, distilgpt2):
    box.serve(cpu_capacity="512MiB")

    def logits(model):
        import torch

        with torch.no_grad():
            return model(torch.tensor([[15137, 3259, 2648]])).logits.float().numpy().tobytes()

    def load_and_share():
        import torch
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(distilgpt2, dtype=torch.bfloat16)
        hold("config", model.config)
        ml.torch.shared_model("gpt2", lambda: model, lambda: type(model)(model.config))
        return logits(model), sum(parameter.nbytes for parameter in model.parameters())

    def attach():
        from transformers import AutoModelForCausalLM

        model = ml.torch.shared_model(
            "gpt2", never, lambda: AutoModelForCausalLM.from_config(held("config"))
        )
        assert model.lm_head.weight is model.transformer.wte.weight
        return logits(model)

    worker = box.worker()
    expected, size = worker(load_and_share)
    identical = worker(attach) == expected
    assert identical
    assert size <= box.used() <= size + 4 * MiB


def test_tensors_in_lists_tuples_and_dicts_are_shared_too(box):
    def run():
        import torch

        def build():
            model = torch.nn.Linear(2, 2)
            model.extras = {"scales": [torch.rand(2), ("label", torch.rand(2))]}
            return model

        loaded = build()
        first, (label, second) = ml.torch.shared_model("m", lambda: loaded, build).extras["scales"]
        expected = loaded.extras["scales"]
        return label, torch.equal(first, expected[0]), torch.equal(second, expected[1][1])

    assert box.worker()(run) == ("label", True, True)


def test_with_no_skeleton_a_model_is_what_load_returned(box):
    def load_more():
        import torch

        model = load()
        torch.nn.utils.parametrizations.weight_norm(model.conv)
        model.first.register_forward_hook(lambda module, inputs, output: output * 2)
        model.settings = {"greedy": True}
        return model

    first, second = box.worker(), box.worker()
    expected = first(lambda: output(load_more()))
    assert first(lambda: output(ml.torch.shared_model("small", load_more))) == expected
    assert second(lambda: output(ml.torch.shared_model("small", never))) == expected
    assert second(lambda: ml.torch.shared_model("small", never).settings) == {"greedy": True}


@pytest.mark.parametrize("with_skeleton", [False, True])
def test_generation_settings_and_quantised_weights_come_from_load(box, with_skeleton):
    def llama(seed):
        import torch
        import transformers as tf

        torch.manual_seed(seed)
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
        model = tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes))
        model.generation_config.max_new_tokens = 3 + seed
        return model.eval()

    def dynamic(seed):
        import torch

        return torch.ao.quantization.quantize_dynamic(llama(seed), {torch.nn.Linear}, torch.qint8)

    def weights_only(seed):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model := llama(seed), Int8WeightOnlyConfig())
        return model

    def check(make):
        import torch

        skeleton, prompt = (lambda: make(2)) if with_skeleton else None, torch.arange(5)[None]
        ours, theirs = ml.torch.shared_model(make.__name__, lambda: make(1), skeleton), make(1)
        assert torch.equal(ours(prompt).logits, theirs(prompt).logits)
        return ours.generate(prompt).tolist() == theirs.generate(prompt).tolist()

    assert all(box.worker()(check, make) for make in (llama, dynamic, weights_only))


def test_a_skeleton_supplies_the_callers_hooks_and_what_does_not_pickle(box):
    def check():
        import threading

        import torch

        calls = []

        def build():
            model = torch.nn.Sequential(torch.nn.Linear(2, 2))
            model[0].lock = threading.Lock()
            model.register_forward_hook(lambda *_: calls.append(model[0].weight.device.type))
            return model

        with pytest.raises(TypeError, match=r"value\._modules\['0'\]\.lock"):
            ml.torch.shared_model("locked", build)
        model = ml.torch.shared_model("locked", build, build)
        with model[0].lock:
            model(torch.ones(2))
        with pytest.raises(ValueError, match=r"'0\.lock' .* pass a skeleton"):
            ml.torch.shared_model("locked", never)
        return calls

    assert box.worker()(check) == ["cpu"]


def test_a_new_version_or_an_expiry_loads_afresh(box):
    def check():
        import torch

        loads = []

        def attach(name, **options):
            def numbered():
                loads.append(model := torch.nn.Linear(1, 1))
                model.bias.data.fill_(len(loads))
                return model

            return ml.torch.shared_model(name, numbered, **options)

        models = [attach("versioned", version=each) for each in ("a", "a", "b", None, "b", "a")]
        models += [attach("brief", ttl=0) for _ in range(2)]
        return [model.bias.item() for model in models]

    assert box.worker()(check) == [1, 1, 2, 2, 2, 3, 4, 5]


@pytest.mark.parametrize("given", ["", "link/weights"], ids=["folder", "file"])
def test_a_model_is_loaded_again_once_its_source_has_changed(box, given):
    def work(folder):
        import torch

        def load():
            loads.append(file.read_text())
            (folder / "__pycache__").mkdir(exist_ok=True)
            (folder / "__pycache__" / loads[-1]).touch()
            return torch.nn.Linear(1, len(loads[-1]))

        def width():
            return ml.torch.shared_model("model", load, source=folder / given).out_features

        folder.mkdir()
        (real := folder.with_name("elsewhere")).mkdir()
        (folder / "link").symlink_to(real)
        file, loads, widths = real / "weights", [], []
        for text in "a", "bb":
            file.write_text(text)
            widths += [width(), width()]
        file.unlink()
        return [*widths, width()], loads

    assert box.worker()(work, box.folder / "model") == ([1, 1, 2, 2, 2], ["a", "bb"])


def test_a_source_that_has_no_files_is_refused_unless_load_writes_them(box):
    def work(folder):
        import torch

        def load():
            (folder / "fetched").touch()
            return torch.nn.Linear(1, 1)

        (folder / "empty").mkdir(parents=True)
        for wrong in "mistyped", "empty":
            ml.torch.shared_model("model", load, source=folder / "fetched")
            with pytest.raises(ValueError, match=f"{wrong}' has no files"):
                ml.torch.shared_model("model", load, source=folder / wrong)

    box.worker()(work, box.folder / "model")


def test_a_source_may_have_hidden_folders_and_links_that_are_renamed_or_form_cycles(box):
    def work(folder):
        import torch

        def load():
            loads.append(None)
            (notes / f"{len(loads)}.metadata").touch()
            return torch.nn.Linear(1, len(loads))

        def widths():
            return {ml.torch.shared_model("model", load, source=folder).out_features for _ in "ab"}

        (hidden := folder / ".cache/huggingface/hub").mkdir(parents=True)
        (notes := hidden.with_name("download")).mkdir()
        for number in range(12):  # There are millions of paths through these.
            (folder / str(number)).mkdir()
            for other in range(12):
                (folder / f"{number}/{other}").symlink_to(folder / str(other))
        (hidden / "file").write_text("a")
        for link in "self", "again", ".cache/up":
            (folder / link).symlink_to(folder)
        loads = []
        seen = [widths()]
        (hidden / "file").write_text("bb")
        seen.append(widths())
        (folder / "best").symlink_to(hidden / "file")
        seen.append(widths())
        (folder / "best").rename(folder / "worst")
        seen.append(widths())
        (folder / "self").unlink()
        (folder / "self").symlink_to(hidden)
        return [*seen, widths()]

    assert box.worker()(work, box.folder / "model") == [{1}, {2}, {3}, {4}, {5}]


def test_a_model_is_deleted_once_its_source_is_removed_but_not_if_it_is_only_out_of_sight(box):
    def work(folder):
        import torch

        def share(name):
            (source := folder / name / "weights").parent.mkdir()
            source.touch()
            ml.torch.shared_model(name, lambda: torch.nn.Linear(1024, 512), source=source)
            return source

        removed, unmounted, _ = map(share, ["removed", "unmounted", "kept"])
        ml.torch.shared_model("no source", lambda: torch.nn.Linear(1024, 512))
        removed.unlink(), unmounted.unlink(), unmounted.parent.rmdir()
        unmounted.parent.symlink_to("/proc")  # Another file system is now in its place.
        share("new")
        return [each.name for each in ml.list_buffers()]

    assert box.worker()(work, box.folder) == ["kept", "new", "no source", "unmounted"]


def test_a_process_that_only_attaches_gets_hidden_states_and_keeps_the_stored_hooks(box):
    def load_hooked():
        import torch
        import transformers as tf

        torch.manual_seed(0)
        model = tf.GPT2Model(tf.GPT2Config(n_layer=2, n_embd=8, n_head=1, vocab_size=9)).eval()
        model.ln_f.register_forward_hook(lambda module, inputs, output: output * 100)
        return model

    def run(load):
        import torch

        model = ml.torch.shared_model("gpt2", load)
        model.ln_f.register_forward_hook(lambda *_: None)
        outputs = model(torch.arange(3)[None], output_hidden_states=True)
        return [each.tolist() for each in (outputs.last_hidden_state, *outputs.hidden_states)]

    assert box.worker(fresh=True)(run, load_hooked) == box.worker(fresh=True)(run, never)


def test_a_skeleton_replaces_nothing_that_load_made_differently(box):
    def check():
        import functools
        import threading

        import torch

        def build(scale=1):
            model = torch.nn.Linear(2, 1)
            weight, model.settings = model.weight, {"lock": threading.Lock(), "scale": scale}
            model.project = lambda inputs: inputs @ weight.T
            model.activation = functools.partial(torch.mul, other=scale)
            model.register_forward_hook(lambda module, inputs, output: output * scale)
            return model

        def with_own_hook():
            model = build()
            model.register_forward_pre_hook(lambda *_, **__: calls.append(1), with_kwargs=True)
            return model

        def facts(model):
            results = model(inputs), model.project(inputs), model.activation(inputs)
            return [each.tolist() for each in results], model.settings["scale"]

        calls, loaded, inputs = [], build(5), torch.ones(2)
        loaded.register_forward_hook(lambda module, inputs, output: output + 7)
        assert facts(ml.torch.shared_model("m", lambda: loaded, with_own_hook)) == facts(loaded)
        return calls

    assert box.worker()(check) == [1]


def test_traced_and_parametrised_recurrent_models(box):
    def check():
        import torch
        from torch import nn

        def traced():
            return torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4)))

        def recurrent():
            return nn.utils.parametrizations.weight_norm(nn.LSTM(4, 4), "weight_hh_l0")

        for make, skeleton in (traced, None), (traced, traced), (recurrent, None):
            loaded, inputs = make(), torch.ones(2, 4)
            model = ml.torch.shared_model("m", lambda each=loaded: each, skeleton)
            assert torch.equal(model(inputs)[0], loaded(inputs)[0])
            ml.delete("m")

    box.worker()(check)
