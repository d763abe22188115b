"""A bounded pool of KV blocks. Those that no request uses are the prefix cache, evicted oldest first."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

# A full block is named by all that leads up to it. A partial one has a name that nothing else matches.
Block = object


class BlockPool:
    def __init__(self, capacity: int, block_size: int, *, caching: bool = True) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self._caching = caching
        self._used: Counter[Block] = Counter()
        self._cached: OrderedDict[Block, None] = OrderedDict()

    @property
    def usage(self) -> float:
        return min(1.0, len(self._used) / self.capacity)

    def span(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def name(self, tokens: Sequence[int], scope: tuple[str, ...]) -> list[Block]:
        blocks: list[Block] = []
        chain = hash(scope)
        for start in range(0, len(tokens), self.block_size):
            part = tokens[start : start + self.block_size]
            chain = hash((chain, *part))
            blocks.append(chain if self._caching and len(part) == self.block_size else object())
        return blocks

    def cached_tokens(self, blocks: Sequence[Block], prompt_tokens: int) -> int:
        """The last token of a prompt is always computed, since it gives the first of the answer."""
        hits = 0
        for block in blocks[: (prompt_tokens - 1) // self.block_size]:
            if block not in self._used and block not in self._cached:
                break
            hits += 1
        return hits * self.block_size

    def fits(self, blocks: Sequence[Block]) -> bool:
        return not self._used or len(self._used) + sum(b not in self._used for b in blocks) <= self.capacity

    def take(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._used[block] += 1
        while self._cached and len(self._used) + len(self._cached) > self.capacity:
            self._cached.popitem(last=False)

    def release(self, blocks: Sequence[Block]) -> None:
        # The tail goes first, so that a prefix outlives its continuations.
        for block in reversed(blocks):
            self._used[block] -= 1
            if not self._used[block]:
                del self._used[block]
                if isinstance(block, int):
                    self._cached[block] = None

    def forget(self) -> None:
        self._cached.clear()
