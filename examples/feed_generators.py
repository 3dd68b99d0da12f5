"""A trainer improves a policy, and two generators sample from each new version of its weights.

    python examples/feed_generators.py

The policy learns to answer each digit with the next one. This example needs PyTorch.
"""

import multiprocessing

import torch

import memlease as ml

NAME = "policy"
STEPS = 30


def make_policy():
    layers = torch.nn.Embedding(10, 64), torch.nn.Linear(64, 10, bias=False)
    return torch.nn.Sequential(*layers)


@torch.no_grad()
def sample(policy, seed):
    torch.manual_seed(seed)
    prompts = torch.randint(10, (256,))
    answers = torch.multinomial(policy(prompts).softmax(1), 1)[:, 0]
    return prompts.tolist(), answers.tolist()


def learn(policy, samples):
    prompts, answers = (torch.tensor(each).flatten() for each in zip(*samples, strict=True))
    rewards = (answers == (prompts + 1) % 10).float()
    surprise = torch.nn.functional.cross_entropy(policy(prompts), answers, reduction="none")
    (surprise * (rewards - rewards.mean())).mean().backward()
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter -= parameter.grad
    policy.zero_grad()
    return rewards.mean().item()


def generate(number, trainer):
    with torch.device("meta"):  # The generator has no weights of its own.
        policy = make_policy()
    for update in ml.watch(NAME, timeout=60):
        policy.load_state_dict(update.value["weights"], assign=True)  # This copies nothing.
        trainer.send(sample(policy, seed=2 * update.value["step"] + number))


def train(generators):
    torch.manual_seed(0)
    policy = make_policy()
    for step in range(STEPS):
        value = {"weights": policy.state_dict(), "step": step}
        # The timeout lets it wait for room, which appears as the generators drop old versions.
        ml.put(NAME, value, replace=True, persistent=False, timeout=60)
        reward = learn(policy, [generator.recv() for generator in generators])
        print(f"step {step}: reward {reward:.3f}", flush=True)


if __name__ == "__main__":
    pipes = [multiprocessing.Pipe(duplex=False) for _ in range(2)]
    for number, (_, sender) in enumerate(pipes):
        multiprocessing.Process(target=generate, args=[number, sender], daemon=True).start()
        sender.close()
    train([receiver for receiver, _ in pipes])
