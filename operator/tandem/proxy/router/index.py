"""What a router remembers of where prompts were sent, and which of them must have been evicted. No I/O."""

from collections import deque
from collections.abc import Iterable
from typing import Final

from tandem.proxy.prompt.hashes import Prompt

_MAX_HOLDERS: Final = 8
_LEARNED_IN_A_ROW: Final = 3  # the most neighbouring hashes that a summary gives
_PERIODS: Final = 16  # in each turnover of a cache


class Holder:
    """An engine during one period. Emptying `boot` forgets all that it was last sent then."""

    def __init__(self, boot: str) -> None:
        self.boot = boot


class _Engine:
    def __init__(self, boot: str) -> None:
        self.holder = Holder(boot)
        self.began = -1  # the engine's count of written tokens when that period did
        self.earlier: deque[tuple[int, Holder]] = deque()  # each with that count at its end


class PrefixIndex:
    """Which engines have been sent which prefixes.

    An engine is known by its boot id, so one that restarts is forgotten. Two generations of entries make a
    cheap LRU: when the young one is full, the old one is dropped.
    """

    def __init__(self, generation: int = 80_000) -> None:
        self._generation = generation
        self._young: dict[int, tuple[Holder, ...]] = {}
        self._old: dict[int, tuple[Holder, ...]] = {}
        self._engines: dict[str, _Engine] = {}

    def __len__(self) -> int:
        return len(self._young) + len(self._old)

    def holders(self, prefix: int) -> tuple[Holder, ...]:
        return self._young.get(prefix) or self._old.get(prefix, ())

    def cached_bytes(self, prompt: Prompt, boot: str) -> int:
        """The length of the prompt's longest prefix that this engine holds."""
        hashes = prompt.hashes
        for at in range(len(hashes) - 1, -1, -1):
            for holder in self.holders(hashes[at]):
                if holder.boot == boot:
                    return prompt.ends[at]
        return 0

    def longest_bytes(self, prompt: Prompt) -> int:
        """The greatest `cached_bytes` of any engine."""
        hashes = prompt.hashes
        for at in range(len(hashes) - 1, -1, -1):
            for holder in self.holders(hashes[at]):
                if holder.boot:
                    return prompt.ends[at]
        return 0

    def cached_by_engine(self, prompt: Prompt) -> dict[str, int]:
        """`cached_bytes` for each boot id that has any."""
        cached: dict[str, int] = {}
        for prefix, end in zip(prompt.hashes, prompt.ends, strict=True):
            for holder in self.holders(prefix):
                cached[holder.boot] = end
        return cached

    def record(self, prompt: Prompt, boot: str) -> None:
        self._rotate()
        holder, known = self._engine(boot).holder, 0
        for prefix in reversed(prompt.hashes):
            known = known + 1 if holder in self._young.get(prefix, ()) else 0
            if known > _LEARNED_IN_A_ROW:  # and so it is for all shorter prefixes
                return
            if not known:
                self._add(prefix, holder)

    def learn(self, hashes: tuple[int, ...], boot: str) -> None:
        """Records what a member says that it has been sent, by whichever router."""
        holder = self._engine(boot).holder
        if holder not in self._young.get(hashes[-1], ()):
            self._rotate()
            for prefix in hashes:
                self._add(prefix, holder)

    def forget_evicted(self, boot: str, written_tokens: int, cache_tokens: int) -> None:
        """A cache drops its least recently used blocks, so it has none from before it last filled anew."""
        engine = self._engine(boot)
        if engine.began < 0:
            engine.began = written_tokens
        elif (written_tokens - engine.began) * _PERIODS >= cache_tokens:
            engine.earlier.append((written_tokens, engine.holder))
            engine.holder, engine.began = Holder(boot), written_tokens
        while engine.earlier and written_tokens - engine.earlier[0][0] >= cache_tokens:
            engine.earlier.popleft()[1].boot = ""

    def keep_only(self, boots: Iterable[str]) -> None:
        self._engines = {boot: self._engines[boot] for boot in boots if boot in self._engines}

    def _engine(self, boot: str) -> _Engine:
        engine = self._engines.get(boot)
        if engine is None:
            engine = self._engines[boot] = _Engine(boot)
        return engine

    def _rotate(self) -> None:
        if len(self._young) >= self._generation:
            self._old, self._young = self._young, {}

    def _add(self, prefix: int, holder: Holder) -> None:
        holders = self.holders(prefix)
        if not holders:
            self._young[prefix] = (holder,)
            return
        others = [each for each in holders if each.boot and each.boot != holder.boot]
        self._young[prefix] = (*others[1 - _MAX_HOLDERS :], holder)
