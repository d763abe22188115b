"""How long the engine takes over a transfer, a prompt and a step, by their size. No I/O.

Routers weigh a hand-off by the first, and pools are sized for latency targets by all three. They are timed
from outside the engine, so they need no metric of it and no profile.
"""

from typing import Final

from tandem.curves import Point
from tandem.state import Timings

_KEPT_TIMINGS: Final = 30  # for each size: older ones fade
_RECENT_HALF_LIFE: Final = 20.0
_STEP_SAMPLE_SECONDS: Final = 1.0
_MAX_SHRINKAGE: Final = 1.5
# Routers avoid transfers that were slow, and so would never learn that they no longer are.
_TRANSFER_LIFETIME: Final = 300.0


class _Mean:
    def __init__(self) -> None:
        self.size = self.seconds = self.updated = 0.0
        self.count = 0


class Curve:
    """A running mean for each doubling of the size. One that gets no new timing stays as it is."""

    def __init__(self) -> None:
        self._means: dict[int, _Mean] = {}

    def add(self, size: int, seconds: float, now: float) -> None:
        mean = self._means.get(size.bit_length())
        if mean is None:
            mean = self._means[size.bit_length()] = _Mean()
        mean.count, mean.updated = min(mean.count + 1, _KEPT_TIMINGS), now
        mean.size += (size - mean.size) / mean.count
        mean.seconds += (seconds - mean.seconds) / mean.count

    def drop_before(self, time: float) -> None:
        self._means = {key: mean for key, mean in self._means.items() if mean.updated >= time}

    def points(self) -> tuple[Point, ...]:
        return tuple(sorted([(round(mean.size, 1), round(mean.seconds, 5)) for mean in self._means.values()]))


class EngineTimer:
    def __init__(self) -> None:
        self._transfers, self._prompts, self._steps = Curve(), Curve(), Curve()
        self._first_tokens = self._first_token_seconds = 0.0
        self._tokens = self._token_seconds = self._token_batches = 0.0
        self._faded_at = self._all_seconds = 0.0
        self._all_tokens = 0

    def saw_transfer(self, tokens: int, seconds: float, now: float) -> None:
        self._transfers.add(tokens, seconds, now)

    def saw_prompt(self, tokens: int, seconds: float, now: float, *, has_waited: bool) -> None:
        self._first_tokens += 1
        self._first_token_seconds += seconds
        if not has_waited:
            self._prompts.add(tokens, seconds, now)

    def follow_steps(self, batch: int, all_tokens: int, all_seconds: float, now: float) -> None:
        """Given the requests in the batch, all the tokens ever streamed, and the sum of their gaps."""
        passed = now - self._faded_at
        if passed < _STEP_SAMPLE_SECONDS:
            return
        tokens, seconds = all_tokens - self._all_tokens, all_seconds - self._all_seconds
        self._all_tokens, self._all_seconds, self._faded_at = all_tokens, all_seconds, now
        self._fade(0.5 ** (passed / _RECENT_HALF_LIFE))
        # Each stream's gaps add up to the time passed. More is a batch that has just ended, or a stall.
        if batch and tokens and seconds <= (batch + 1) * passed * _MAX_SHRINKAGE:
            self._steps.add(batch, seconds / tokens, now)
            self._tokens += tokens
            self._token_seconds += seconds
            self._token_batches += batch * tokens

    def _fade(self, kept: float) -> None:
        self._first_tokens *= kept
        self._first_token_seconds *= kept
        self._tokens *= kept
        self._token_seconds *= kept
        self._token_batches *= kept

    def report(self, now: float, *, is_for_targets: bool) -> Timings:
        self._transfers.drop_before(now - _TRANSFER_LIFETIME)
        if not is_for_targets:
            return Timings(self._transfers.points())
        return Timings(
            transfers=self._transfers.points(),
            prompts=self._prompts.points(),
            steps=self._steps.points(),
            first_tokens=round(self._first_tokens, 3),
            first_token_seconds=round(self._first_token_seconds, 5),
            tokens=round(self._tokens, 3),
            token_seconds=round(self._token_seconds, 5),
            token_batches=round(self._token_batches, 3),
        )
