"""A clock that stands still while this process does."""

from collections.abc import Callable
from time import monotonic
from typing import Final

TICK: Final = 0.1
_LONGEST_STEP: Final = 5 * TICK


class AwakeClock:
    """Silence counts only while we could have heard: a starved or frozen sidecar blames nobody."""

    def __init__(self, source: Callable[[], float] = monotonic) -> None:
        self._source = source
        self._ticked = source()
        self._awake = 0.0

    def tick(self) -> None:
        self._awake, self._ticked = self.now(), self._source()

    def now(self) -> float:
        step = self._source() - self._ticked
        return self._awake + (step if step < _LONGEST_STEP else _LONGEST_STEP)
