"""Finds the token with which a chat template ends the assistant's turn.

A model learns to write it, whether or not anyone listed it as a stop token.
"""

from collections.abc import Callable, Collection, Sequence

from lorafleet_deployments.text.tokenizer import Json

ANSWER = "Quite so"
CHAT = [{"role": "user", "content": "Is it so?"}, {"role": "assistant", "content": ANSWER}]
SAMPLES = (CHAT, [{"role": "system", "content": "Be brief."}, *CHAT])  # some insist on the second
MAX_ENDING = 200  # characters


def find_turn_ending(render: Callable[[list[Json]], str | None]) -> str:
    """What follows the last answer. `render` adds no generation prompt, and fails with None."""
    text = next(filter(None, map(render, SAMPLES)), "")
    return text.rpartition(ANSWER)[2].strip()[:MAX_ENDING] if ANSWER in text else ""


def end_of_turn_id(ending: str, added_tokens: Sequence[Json], stops: Collection[int]) -> int | None:
    """One of `stops` if that will do. Never an ordinary token, which may occur within an answer."""
    found = [t for t in added_tokens if t["content"].strip() and t["content"] in ending]
    found.sort(key=lambda token: (ending.find(token["content"]), -len(token["content"])))
    in_order_of_preference = (
        *(token for token in found if token["id"] in stops),
        *(token for token in found if token["special"]),
        *(token for token in found if ending.endswith(token["content"])),
    )
    return next((token["id"] for token in in_order_of_preference), None)
