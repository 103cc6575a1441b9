"""A fine-tune that edits its prompt. It corrects the typos that we put in the manual's text."""

import os
import random
import re
import sys
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from zlib import crc32

from benchmarks.speed.assets import Assets, writing_atomically
from lorafleet_cluster.environment import NO_HUB_KERNEL

DOCS = Path(__file__).parents[2] / "docs"
TYPO_RATE = 0.15  # of the words that have four letters or more
SHORTEST, LONGEST = 300, 700  # characters in a paragraph
LEARNING_RATE = 5e-4


def paragraphs(is_held_out: bool) -> list[str]:
    """Return the prose of half the pages. Their names decide, so a new page moves no other."""
    pages = [p for p in sorted(DOCS.glob("*.md")) if crc32(p.stem.encode()) % 2 == is_held_out]
    blocks = (block for page in pages for block in page.read_text().split("\n\n"))
    plain = (re.sub(r"\]\(.*?\)|[][`*]", "", " ".join(block.split())) for block in blocks)
    texts = [text for text in plain if SHORTEST <= len(text) <= LONGEST and text[0].isupper()]
    return random.Random(0).sample(texts, len(texts))


def prompt_for(text: str, rng: random.Random) -> str:
    """Return a request to correct a text, in which some words have lost or swapped a letter."""

    def misspell(match: re.Match[str]) -> str:
        word, at = match[0], rng.randrange(1, len(match[0]) - 1)
        if rng.random() > TYPO_RATE:
            return word
        return word[:at] + word[at + 1] + rng.choice(["", word[at]]) + word[at + 2 :]

    return "Correct the typos.\n\n" + re.sub(r"[a-z]{4,}", misspell, text)


def trained(assets: Assets, num_examples: int) -> Path:
    """Return the adapter's folder. The first call trains it."""
    if not (folder := assets.folder / f"proofreader-{num_examples}").exists():
        print(f"Training {folder}", file=sys.stderr)
        with writing_atomically(folder) as partial:
            texts = islice(cycle(paragraphs(is_held_out=False)), num_examples)
            _train(assets.model, list(texts), partial)
    return folder


def _train(base: Path, texts: list[str], folder: Path) -> None:
    os.environ.update(NO_HUB_KERNEL)
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer: Any = AutoTokenizer.from_pretrained(base)
    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=dtype), config)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(texts))
    for text in texts:
        chat = [{"role": "user", "content": prompt_for(text, rng)}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        answer = tokenizer.encode(text + tokenizer.eos_token, add_special_tokens=False)
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits
        torch.nn.functional.cross_entropy(logits[0].float(), torch.tensor(answer)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(str(folder))
