"""How many requests to give an engine so that its batch is full, and its own queue short. No I/O.

What an engine runs at once depends on its memory and on the prompts, so the limit follows its metrics. While
the engine has a queue, the limit is what leaves a few in it. While it has none and requests are held back,
the limit grows, and faster with each reading.
"""

from typing import Final

_FIRST: Final = 64  # where the engine's slots are not stated
_SPARE_SHARE: Final = 8


class BatchLimit:
    def __init__(self, slots: int, *, may_exceed: bool) -> None:
        """`slots` is 0 if they are not stated. `may_exceed`: some requests are still on a prefill pool."""
        self.value = self._step = slots + _spare(slots) if slots else _FIRST
        self._most = self.value if slots and not may_exceed else 1 << 30
        self._has_queue = self._was_holding = False

    @property
    def is_reached(self) -> bool:
        """Whether the engine is known to be full at this limit."""
        return self._has_queue or self.value >= self._most

    def follow(self, given: int, held: int, running: int, queued: int) -> None:
        spare, self._has_queue = _spare(running), queued > 0
        if queued:
            self.value, self._step = max(given - queued, running) + spare, spare
        elif held and self._was_holding:  # or the reading may be from before the requests came
            self.value, self._step = self.value + self._step, min(2 * self._step, self.value)
        self.value, self._was_holding = min(self.value, self._most), held > 0


def _spare(running: int) -> int:
    """So that a place in the batch is taken in the very next step."""
    return max(running // _SPARE_SHARE, 1)
