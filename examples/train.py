"""Trains the example fine-tunes with PEFT, in a few minutes on a CPU.

    .venv/bin/python examples/train.py [NAME ...]

Each data/NAME.jsonl becomes adapters/NAME/. A language model wrote the data.
"""

import json
import os
import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

from lorafleet_cluster.environment import NO_HUB_KERNEL

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parent
EPOCHS = 4
LEARNING_RATE = 2e-3
UNSEEN_PROMPTS = ["What is the sun?", "Tell me about the sea.", "How do I bake bread?"]


def prompt_ids(tokenizer: PreTrainedTokenizerBase, prompt: str) -> list[int]:
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def train(tokenizer: PreTrainedTokenizerBase, rows: list[dict[str, str]]) -> PeftModel:
    random.seed(0)
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    config = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, EPOCHS * len(rows))
    for epoch in range(EPOCHS):
        total_loss = 0.0
        for row in random.sample(rows, len(rows)):
            prompt = prompt_ids(tokenizer, row["prompt"])
            answer = tokenizer.encode(row["answer"] + tokenizer.eos_token)
            # Only the answer is learned, so only its positions need logits.
            inputs = torch.tensor([prompt + answer[:-1]])
            logits = model(inputs, logits_to_keep=len(answer)).logits[0]
            loss = torch.nn.functional.cross_entropy(logits, torch.tensor(answer))
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            total_loss += loss.item()
        print(f"  epoch {epoch + 1}: loss {total_loss / len(rows):.2f}", flush=True)
    return model


def save(model: PeftModel, folder: Path) -> None:
    model.to(torch.bfloat16).save_pretrained(folder)  # half the size, to be kept in git
    (folder / "README.md").unlink()  # PEFT's blank model card


def show(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, folder)
    for prompt in UNSEEN_PROMPTS:
        ids = prompt_ids(tokenizer, prompt)
        output = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=48)
        answer = tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)
        print(f"  {prompt} {answer!r}", flush=True)


def main() -> None:
    os.environ.update(NO_HUB_KERNEL)  # or bitsandbytes, if installed, may run code from the hub
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    for name in sys.argv[1:] or sorted(file.stem for file in EXAMPLES.glob("data/*.jsonl")):
        print(f"Training {name}", flush=True)
        lines = (EXAMPLES / "data" / f"{name}.jsonl").read_text().splitlines()
        folder = EXAMPLES / "adapters" / name
        save(train(tokenizer, [json.loads(line) for line in lines]), folder)
        show(tokenizer, folder)


if __name__ == "__main__":
    main()
