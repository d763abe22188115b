"""Whether a canary serves worse than the old revision.

A difference counts only if it matters, and is three standard errors, so that chance rolls nothing back.
"""

from collections.abc import Iterable
from math import exp, sqrt
from typing import Final

from tandem.api.status import SideStatus
from tandem.plan.latency.advice import shown
from tandem.state import CanaryTraffic, Latencies, SideTraffic

MIN_REQUESTS: Final = 20  # on each side
_STANDARD_ERRORS: Final = 3.0
_MIN_ERRORS: Final = 3
_MORE_ERRORS: Final = 0.01  # of all requests
_SLOWER: Final = 1.5
# Each measure's words, and the seconds by which it must differ for anyone to notice.
_MEASURES: Final = {
    "first_token": ("its first token takes", 0.05),
    "per_token": ("each later token takes", 0.005),
    "unstreamed": ("each token of an unstreamed answer takes", 0.005),
}


def total(reports: Iterable[CanaryTraffic], attempt: str) -> CanaryTraffic:
    """Of all routers."""
    own = [each for each in reports if each.attempt == attempt]
    return CanaryTraffic(attempt, _sum([each.stable for each in own]), _sum([each.canary for each in own]))


def is_enough(traffic: CanaryTraffic) -> bool:
    return min(traffic.stable.requests, traffic.canary.requests) >= MIN_REQUESTS


def more_errors(traffic: CanaryTraffic) -> str:
    """Empty if it has not."""
    old, new = traffic.stable, traffic.canary
    if new.errors < _MIN_ERRORS or old.requests < MIN_REQUESTS:
        return ""
    pooled = (old.errors + new.errors) / (old.requests + new.requests)
    error = sqrt(pooled * (1 - pooled) * (1 / old.requests + 1 / new.requests))
    if new.errors / new.requests - old.errors / old.requests <= max(_MORE_ERRORS, _STANDARD_ERRORS * error):
        return ""
    before = f"the old revision {old.errors} of {old.requests}"
    return f"it failed {new.errors} of {new.requests} requests, and {before}"


def slower(traffic: CanaryTraffic) -> str:
    """Empty if it is not."""
    for name, (words, noticeable) in _MEASURES.items():
        old, new = getattr(traffic.stable, name), getattr(traffic.canary, name)
        if min(old.count, new.count) < MIN_REQUESTS // 2:
            continue
        before, after = exp(_mean(old)), exp(_mean(new))
        is_sure = _mean(new) - _mean(old) > _STANDARD_ERRORS * sqrt(_uncertainty(old) + _uncertainty(new))
        if is_sure and after > max(_SLOWER * before, before + noticeable):
            return f"{words} {shown(after)}, and the old revision's {shown(before)}"
    return ""


def side_status(side: SideTraffic) -> SideStatus:
    measured = {name: getattr(side, name) for name in _MEASURES}
    means = {f"{name}_seconds": round(exp(_mean(each)), 4) for name, each in measured.items() if each.count}
    return SideStatus(requests=side.requests, errors=side.errors, **means)


def _mean(latencies: Latencies) -> float:
    return latencies.log_sum / latencies.count


def _uncertainty(latencies: Latencies) -> float:
    """The variance of the mean."""
    return max(latencies.log_squares / latencies.count - _mean(latencies) ** 2, 0.0) / (latencies.count - 1)


def _sum(sides: list[SideTraffic]) -> SideTraffic:
    def latencies(name: str) -> Latencies:
        parts: list[Latencies] = [getattr(side, name) for side in sides]
        sums = sum(each.log_sum for each in parts), sum(each.log_squares for each in parts)
        return Latencies(sum(each.count for each in parts), *sums)

    requests, errors = sum(side.requests for side in sides), sum(side.errors for side in sides)
    return SideTraffic(requests, errors, *map(latencies, _MEASURES))
