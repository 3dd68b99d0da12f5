"""A worker whose language model shares its weights with every other copy of this program.

Run several at once, or one after another. One loads and converts the model, and the rest attach.
It needs PyTorch and transformers, and downloads about 350 MB the first time.

    for worker in 1 2 3 4; do python examples/shared_model.py & done; wait
    memlease rm distilbert/distilgpt2:cpu
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import memlease as ml


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--device", default="cpu", help="cpu, or cuda")
    parser.add_argument("--prompt", default="Four workers share")
    options = parser.parse_args()

    def load() -> torch.nn.Module:
        print("loading the weights")
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
        return model.to(options.device)

    def skeleton() -> torch.nn.Module:
        config = AutoConfig.from_pretrained(options.model)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    model = ml.torch.shared_model(f"{options.model}:{options.device}", load, skeleton)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(options.device)
    tokens = model.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(tokens[0]))


if __name__ == "__main__":
    main()
