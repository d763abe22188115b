"""What a router has lately been asked for, and how well that met the latency targets. No I/O."""

from typing import Final

from tandem.proxy.request import STATUS_CLIENT_LEFT, Request
from tandem.state import Targets, Traffic

_DEMAND_HALF_LIFE: Final = 20.0  # short, so that pools follow the load
_DEMAND_SPAN: Final = _DEMAND_HALF_LIFE / 0.6931  # the seconds of a steady load that its faded sum holds
_HALF_LIFE: Final = 120.0  # of all else: long, so that a share rests on many requests
_NEGLIGIBLE: Final = 0.001


class _Tally:
    """A count of things, with the sum of their sizes and how many met their target."""

    def __init__(self) -> None:
        self.count = self.total = self.met = 0.0

    def add(self, size: float, target: float = 0.0) -> None:
        self.count += 1
        self.total += size
        self.met += float(size <= target)

    def fade(self, kept: float) -> None:
        self.count, self.total, self.met = self.count * kept, self.total * kept, self.met * kept

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0.0


class TrafficMeter:
    def __init__(self, targets: Targets, now: float) -> None:
        self.targets, self._faded_at = targets, now
        self._prompts, self._answers = _Tally(), _Tally()  # in tokens
        self._by_size: dict[int, _Tally] = {}
        self._first_tokens, self._gaps, self._unanswered = _Tally(), _Tally(), _Tally()  # in seconds

    def saw_prompt(self, uncached_tokens: int) -> None:
        self._prompts.add(uncached_tokens)
        size = (uncached_tokens * uncached_tokens).bit_length()  # two for each doubling
        self._by_size.setdefault(size, _Tally()).add(uncached_tokens)

    def saw_end(self, request: Request, status: int, seconds: float) -> None:
        """Of a request for a stream. One that got no token is a miss, unless that was its client's doing."""
        first = request.first_token
        if first:
            self.saw_stream(first - request.arrived, request.later_tokens, request.last_token - first)
        elif status == 200:  # it came in one piece
            self.saw_stream(seconds, 0, 0.0)
        elif (
            status == 429
            or status >= 500
            or (status == STATUS_CLIENT_LEFT and seconds > self.targets.first_token)
        ):
            self._unanswered.add(seconds)

    def saw_stream(self, first_token: float, later_tokens: int, later_seconds: float) -> None:
        self._first_tokens.add(first_token, self.targets.first_token)
        self._answers.add(later_tokens)
        if later_tokens:
            self._gaps.add(later_seconds / later_tokens, self.targets.per_token)

    def fade(self, now: float) -> None:
        passed, self._faded_at = now - self._faded_at, now
        for tally in (self._prompts, self._answers):
            tally.fade(0.5 ** (passed / _DEMAND_HALF_LIFE))
        kept: float = 0.5 ** (passed / _HALF_LIFE)
        for tally in (self._first_tokens, self._gaps, self._unanswered, *self._by_size.values()):
            tally.fade(kept)
        self._by_size = {size: tally for size, tally in self._by_size.items() if tally.count > _NEGLIGIBLE}

    def report(self) -> Traffic:
        rate, first_tokens = self._prompts.count / _DEMAND_SPAN, self._first_tokens
        return Traffic(
            targets=self.targets,
            requests_per_second=rate,
            prompt_tokens_per_second=rate * self._prompts.mean,
            answer_tokens_per_second=rate * self._answers.mean,
            prompts=tuple(sorted([(round(each.mean, 1), each.count) for each in self._by_size.values()])),
            streams=first_tokens.count + self._unanswered.count,
            first_tokens=first_tokens.count,
            first_tokens_met=first_tokens.met,
            first_token_seconds=first_tokens.total,
            answers=self._gaps.count,
            per_token_met=self._gaps.met,
            per_token_seconds=self._gaps.total,
        )
