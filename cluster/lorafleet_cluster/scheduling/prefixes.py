"""Which replica saw the start of a prompt, so that a chat's next turn can go back to it."""

from collections import OrderedDict
from collections.abc import Sequence

BLOCK_TOKENS = 16
REMEMBERED = 200_000


def hash_prefixes(tenant: str, digest: str | None, prompt: tuple[int, ...]) -> list[int]:
    """One hash for each whole block, covering all that comes before it."""
    hashes = [hash((tenant, digest))]
    for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], prompt[end - BLOCK_TOKENS : end])))
    return hashes[1:]


class Prefixes:
    """Only whole prompts are noted, so a common system prompt draws nobody to one replica."""

    def __init__(self) -> None:
        self._replicas: OrderedDict[int, str] = OrderedDict()

    def note(self, hashes: Sequence[int], replica: str) -> None:
        for each in hashes[-2:]:  # a template may rewrite the last few tokens in the next turn
            self._replicas[each] = replica
            self._replicas.move_to_end(each)
            if len(self._replicas) > REMEMBERED:
                self._replicas.popitem(last=False)

    def cached_tokens(self, hashes: Sequence[int]) -> dict[str, int]:
        """By replica."""
        return {
            self._replicas[each]: BLOCK_TOKENS * number
            for number, each in enumerate(hashes, 1)
            if each in self._replicas
        }
