"""vLLM's engines, in workers that outlast a test because vLLM is slow to import."""

import contextlib
import gc
import logging

import memlease as ml
from harness import inside, scratch_directory
from harness.worker import Worker


@contextlib.contextmanager
def two_workers(env, prepare):
    with scratch_directory() as folder, contextlib.ExitStack() as stack:
        env = env | {
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_CACHE_ROOT": str(folder),
            "VLLM_CONFIG_ROOT": str(folder),
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_USE_FLASHINFER_SAMPLER": "0",
            "OMP_NUM_THREADS": "1",
        }
        workers = Worker(env), Worker(env)
        for worker in workers:
            stack.callback(worker.kill)
            worker.start(prepare)
        for worker in workers:
            worker.result(seconds=280)  # The first import also compiles vLLM.
            worker(_freeze_modules)
        yield workers


@contextlib.contextmanager
def connected(workers, address):
    for worker in workers:
        worker(lambda: ml.connect(address) and None)
    yield workers
    for worker in workers:
        worker(stop)
        worker(inside.start_afresh)


# The rest is for use inside a worker.

_running = []


def _freeze_modules():
    """vLLM collects garbage many times for each engine, which would take most of a test's time."""
    gc.freeze()
    gc.freeze = gc.unfreeze = lambda: None


def save_model(folder, seed=0, width=256, kind="llama", **settings):
    """A small model with random weights, and no tokenizer."""
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=512,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        initializer_range=0.2,
        **settings,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def start(folder, **options):
    """Starts an engine in place of the last one, and gives what the plug-in has logged."""
    import vllm

    options = {"load_format": "memlease", "skip_tokenizer_init": True} | options
    return adopt(lambda: vllm.LLM(str(folder), **options))


def adopt(make_engine):
    stop()
    with logged() as lines:
        _running.append(make_engine())
    return "\n".join(lines)


@contextlib.contextmanager
def logged():
    def note(record):
        lines.append(record.getMessage())
        return True

    lines, logger = [], logging.getLogger("vllm.memlease")
    logger.addFilter(note)  # vLLM would remove a handler.
    yield lines
    logger.removeFilter(note)


def stop():
    import torch
    from vllm.model_executor.model_loader.reload.layerwise import LAYERWISE_INFO

    from memlease._vllm import sleep

    if _running:
        _running.pop().llm_engine.engine_core.shutdown()
        LAYERWISE_INFO.clear()  # There vLLM keeps for ever the layers that it has quantised.
        gc.collect()
    torch.cuda.empty_cache()
    sleep._regions.clear()  # The next test has another client.


def llm():
    return _running[0]


def worker():
    return llm().llm_engine.model_executor.driver_worker.worker


def model():
    return worker().get_model()


def generate(prompts=((1, 5, 9, 200), (7, 300)), **options):
    import vllm

    greedy = vllm.SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    prompts = [{"prompt_token_ids": list(each)} for each in prompts]
    outputs = llm().generate(prompts, greedy, use_tqdm=False, **options)
    return [list(each.outputs[0].token_ids) for each in outputs]
