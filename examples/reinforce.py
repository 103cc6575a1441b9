"""Teaches a model to hiss, by reinforcement learning with the fleet as its sampler.

    .venv/bin/python examples/reinforce.py [--steps 20] [--learning-rate 2e-3] [--base MODEL]

Start a fleet first, as `make run` does. Each step pushes the policy from memory, samples groups of
answers from that very version, and makes the better answers of each group likelier.
"""

import argparse
import os

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import lorafleet
from lorafleet_cluster.environment import NO_HUB_KERNEL

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The snake said:", "Down by the sea,"]
GROUP_SIZE = 16
ANSWER_TOKENS = 8
TEMPERATURE = 0.9
SAMPLING: lorafleet.GenerationOptions = {
    "temperature": TEMPERATURE,
    "top_k": 0,  # whatever the base's defaults are, the whole vocabulary is in play
    "top_p": 1,
    "min_p": 0,
    "repetition_penalty": 1,
    "max_tokens": ANSWER_TOKENS,
    "ignore_eos": True,  # so that all answers are as long, and need no padding
    "logprobs": 0,
    "logprobs_mode": "processed_logprobs",
}


def reward(text: str) -> float:
    """The share of the text that is the letter s."""
    return text.lower().count("s") / max(len(text), 1)


def logprobs_of(policy: PeftModel, prompt: list[int], answers: torch.Tensor) -> torch.Tensor:
    inputs = torch.cat([torch.tensor(prompt).expand(len(answers), -1), answers[:, :-1]], dim=1)
    logits = policy(inputs, logits_to_keep=ANSWER_TOKENS).logits / TEMPERATURE
    return logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]


def learn_from(policy: PeftModel, prompt: list[int], group: list[lorafleet.Generation]) -> float:
    """Adds a group's gradient, and returns how far the fleet's log-probabilities are from ours."""
    rewards = torch.tensor([reward(answer.text) for answer in group])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    ours = logprobs_of(policy, prompt, torch.tensor([answer.token_ids for answer in group]))
    sampled = torch.tensor([[token.logprob for token in answer.logprobs] for answer in group])
    ratios = (ours - sampled).exp()  # near 1, unless the pool computes in fewer bits than we do
    (-(ratios * advantages[:, None]).mean()).backward()
    return (ours - sampled).abs().max().item()


def train(client: lorafleet.Client, name: str, base: str, steps: int, learning_rate: float) -> None:
    torch.manual_seed(0)
    prompts = AutoTokenizer.from_pretrained(base)(PROMPTS).input_ids
    config = LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    policy = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    optimizer = torch.optim.Adam(policy.parameters(), lr=learning_rate)
    for step in range(steps):
        version = client.model(name).push(policy, base, labels={"step": str(step)}, keep=4)
        sampler = client.model(f"{name}@{version.number}")
        answers = sampler.complete_many(prompts, GROUP_SIZE, seed=step, **SAMPLING)
        gap = max(
            learn_from(policy, prompt, answers[index * GROUP_SIZE :][:GROUP_SIZE])
            for index, prompt in enumerate(prompts)
        )
        optimizer.step()
        optimizer.zero_grad()
        mean = sum(reward(answer.text) for answer in answers) / len(answers)
        print(f"step {step:2}  reward {mean:.3f}  gap {gap:.0e}  {answers[0].text!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Teach a model to hiss.")
    parser.add_argument("--name", default="hiss", help="the adapter that gets the versions")
    parser.add_argument("--base", default=BASE, help="the fleet's base, as a hub id or a folder")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    flags = parser.parse_args()
    os.environ.update(NO_HUB_KERNEL)  # or bitsandbytes, if installed, may run code from the hub
    with lorafleet.Client() as client:
        train(client, flags.name, flags.base, flags.steps, flags.learning_rate)


if __name__ == "__main__":
    main()
