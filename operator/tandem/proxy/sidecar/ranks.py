"""The progress of each data-parallel rank. No I/O.

One rank can hang while the others keep the engine's totals moving. So a quiet rank is sent a probe of its
own, and is silent while that is unanswered and its own counters stand still.

Ranks that run in lockstep all wait for the slowest, and a probe takes several of their steps. So silence
counts only once some other rank has moved many times over, which in lockstep it cannot. If no rank moves,
health.py finds the whole engine stalled.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from tandem.engines.wire import Rank
from tandem.state import Settings

PROBE_AFTER = 1 / 3  # of the stall time-out
PROBE_PAUSE = 0.5
# A step can show twice, in an answer and in a reading, and a probe may wait behind a few.
_BEHIND_BY_STEPS = 12
# Of the stall time-out. Once a probe is this late, the other ranks are probed until one is that far ahead.
_LATE_AFTER = 1 / 10


@dataclass
class _Watched:
    reading: Rank
    life: float  # its last sign of life
    has_worked: bool
    probed: float | None = None  # when the first probe since then was sent
    others_moved: Counter[int] = field(default_factory=Counter)  # since that probe, by rank

    @property
    def is_behind(self) -> bool:
        return max(self.others_moved.values(), default=0) >= _BEHIND_BY_STEPS


class RankWatch:
    """For one run of the engine."""

    def __init__(self) -> None:
        self._ranks: dict[int, _Watched] = {}
        self._read = 0.0

    def saw_reading(self, readings: Mapping[int, Rank], now: float) -> None:
        self._read = now
        self._ranks = {rank: each for rank, each in self._ranks.items() if rank in readings}
        for rank, reading in readings.items():
            watched = self._ranks.setdefault(rank, _Watched(reading, now, has_worked=False))
            watched.has_worked |= reading.progress > 0
            if reading != watched.reading:
                watched.reading = reading
                self._saw_life(rank, now)

    def sent_probe(self, rank: int, now: float) -> None:
        if (watched := self._ranks.get(rank)) and watched.probed is None:
            watched.probed = now

    def ended_probe(self, rank: int, now: float) -> None:
        """However it ended: a refusal or a lost connection is no hang."""
        if rank in self._ranks:
            self._ranks[rank].has_worked = True
            self._saw_life(rank, now)

    def _saw_life(self, rank: int, now: float) -> None:
        for watched in self._ranks.values():
            if watched.probed is not None:
                watched.others_moved[rank] += 1
        watched = self._ranks[rank]
        watched.life, watched.probed = now, None
        watched.others_moved.clear()

    def _with_late_probe(self, now: float, settings: Settings) -> list[_Watched]:
        before = now - settings.stall_timeout * _LATE_AFTER
        return [each for each in self._ranks.values() if each.probed is not None and each.probed < before]

    def to_probe(self, now: float, settings: Settings) -> list[int]:
        is_undecided = any(not each.is_behind for each in self._with_late_probe(now, settings))
        quiet = PROBE_PAUSE if is_undecided else settings.stall_timeout * PROBE_AFTER
        return [rank for rank, each in self._ranks.items() if now - each.life >= quiet or not each.has_worked]

    def longest_silence(self, settings: Settings, grace: float = 0.0) -> tuple[float, int | None]:
        """How long, and whose. It ends at the last reading, since a busy rank shows its work only there.

        A rank's first request may compile kernels, so that much `grace` is taken off.
        """
        silences: list[tuple[float, int | None]] = []
        for rank, each in self._ranks.items():
            if each.probed is not None and each.is_behind:
                since = max(each.life, each.probed - settings.stall_timeout * PROBE_AFTER)
                silences.append((self._read - since - (0.0 if each.has_worked else grace), rank))
        return max(silences, default=(0.0, None))

    def all_ran_until(self, now: float, settings: Settings) -> float:
        """A rank counts as running unless its probe is late."""
        late = self._with_late_probe(now, settings)
        return min((each.life for each in late if each.has_worked), default=now)

    def ignore_silence_until(self, time: float) -> None:
        for each in self._ranks.values():
            each.life = max(each.life, time)
