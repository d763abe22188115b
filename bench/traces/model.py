"""An engine on paper: it computes one prompt at a time, in order, and caches their blocks. No I/O."""

from collections import OrderedDict
from collections.abc import Sequence

from bench.traces.trace import BLOCK_TOKENS, Arrival

ENGINES = 8
TOKENS_PER_SECOND = 8000
BLOCKS = 2000
STEP_SECONDS = 0.025  # for each token of an answer, and for the first besides its prompt


class Cache:
    """The least recently used block goes first, and a prompt's tail before its head."""

    def __init__(self, blocks: int = BLOCKS) -> None:
        self._size = blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def __contains__(self, block: int) -> bool:
        return block in self._blocks

    def take(self, blocks: Sequence[int], tokens: int) -> int:
        """Caches a prompt, and returns how many of its tokens were cached already."""
        hits = next((at for at, block in enumerate(blocks) if block not in self._blocks), len(blocks))
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self._size:
            self._blocks.popitem(last=False)
        return min(hits * BLOCK_TOKENS, tokens)


class Engine:
    def __init__(self, speed: float = TOKENS_PER_SECOND, blocks: int = BLOCKS) -> None:
        self._speed, self.cache, self._free_at = speed, Cache(blocks), 0.0
        self.cache_tokens, self.written_tokens = blocks * BLOCK_TOKENS, 0

    def take(self, blocks: Sequence[int], tokens: int, now: float) -> tuple[float, int]:
        """When the first token comes, and how many of the prompt's tokens were cached."""
        cached = self.cache.take(blocks, tokens)
        self.written_tokens += tokens - cached
        self._free_at = max(self._free_at, now) + (tokens - cached) / self._speed
        return self._free_at + STEP_SECONDS, cached


def pooled_hits(trace: Sequence[Arrival], engines: int = ENGINES) -> int:
    """The tokens that one cache of all the engines' size would have had."""
    cache = Cache(engines * BLOCKS)
    return sum(cache.take(each.hash_ids, each.input_length) for each in trace)
