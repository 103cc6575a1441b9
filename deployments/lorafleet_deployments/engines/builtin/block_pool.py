"""The blocks of the cache's memory, with their reference counts and the prefix cache."""

from collections import Counter, OrderedDict
from collections.abc import Hashable


class BlockPool:
    """Hands out blocks by number.

    A block with a key is never written again, so any number of sequences may share it. When none
    does, it is idle: it stays in the prefix cache until its room is needed.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.ref_counts: Counter[int] = Counter()  # of the blocks in use only
        self.cached: dict[Hashable, int] = {}  # by key
        self._keys: dict[int, Hashable] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        # Those of them that background work used last. They go first, lest a job flush the rest.
        self._expendable: OrderedDict[int, None] = OrderedDict()
        # A stack, so that freed blocks are reused before untouched memory is.
        self._free = list(reversed(range(num_blocks)))

    @property
    def num_used(self) -> int:
        return len(self.ref_counts)

    @property
    def num_idle(self) -> int:
        return len(self._idle)

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._idle)

    def take(self) -> int:
        """Return a block to write: a free one, or else the least recently used idle one."""
        if not self._free:
            self.forget(self._keys[next(iter(self._expendable or self._idle))])
        return self.acquire(self._free.pop())

    def acquire(self, block: int) -> int:
        self._idle.pop(block, None)
        self._expendable.pop(block, None)
        self.ref_counts[block] += 1
        return block

    def release(self, block: int, is_expendable: bool = False) -> None:
        self.ref_counts[block] -= 1
        if self.ref_counts[block]:
            return
        del self.ref_counts[block]
        if block in self._keys:
            self._idle[block] = None
            if is_expendable:
                self._expendable[block] = None
        else:
            self._free.append(block)

    def cache(self, block: int, key: Hashable) -> int:
        """Put a block in the prefix cache, and return the block to use from now on.

        If the cache already has one with that key, the caller's reference moves to that one.
        """
        if key in self.cached:
            self.release(block)
            return self.acquire(self.cached[key])
        self.cached[key], self._keys[block] = block, key
        return block

    def forget(self, key: Hashable) -> None:
        """Free the block with that key, if there is one and it is idle."""
        if (block := self.cached.get(key)) is not None and block in self._idle:
            del self.cached[key], self._keys[block], self._idle[block]
            self._expendable.pop(block, None)
            self._free.append(block)
