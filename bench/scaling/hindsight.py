"""The cheapest schedule of replicas with which nine requests in ten meet both targets, given the whole trace.

Each minute of the trace is first run with each size of a pool, beside an ample other, to count its misses.
Dynamic programming then finds the cheapest sizes for a price of a miss, paying for each replica's start. The
price is searched for by running the schedules, so the result is one that really meets the targets.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby

from bench.scaling.azure import Request
from bench.scaling.service import ROLES, Hardware, Outcome, PaperService, Sizes
from tandem.state import RouterState, Targets

_WINDOW = 60  # seconds
_AMPLE = 64
_HOPELESS = 0.9  # of a window's requests. With so many misses, a queue would grow into the next windows


def best_schedule(requests: Sequence[Request], targets: Targets, hardware: Hardware) -> Outcome:
    windows = [list(own) for _, own in groupby(requests, lambda each: each.time // _WINDOW)]
    misses = {role: _misses_by_window(role, windows, targets, hardware) for role in ROLES}
    best, low, high = None, 0.01, 100.0  # the price, in seconds of a replica
    for _ in range(8):
        price = math.sqrt(low * high)
        plan = {role: _cheapest(misses[role], price, hardware.start_seconds) for role in ROLES}
        outcome = _follow(plan, requests, targets, hardware)
        if outcome.share(targets) < 0.9:
            low = price
        else:
            high, best = price, min(best or outcome, outcome, key=lambda each: each.replica_seconds)
    if best is None:
        raise ValueError("no schedule meets these targets")
    return best


def _misses_by_window(
    role: str, windows: Sequence[list[Request]], targets: Targets, hardware: Hardware
) -> list[dict[int, int]]:
    """For each size from the least that keeps up, to one beyond which more do not help."""
    found, size = [], 1
    for at, own in enumerate(windows):
        # Its requests meet those of its neighbours.
        before, after = windows[at - 1] if at else [], windows[at + 1] if at + 1 < len(windows) else []
        before, after = before[len(before) // 2 :], after[: len(after) // 3] if role == "decode" else []
        part = [each._replace(time=each.time - (at - 1) * _WINDOW) for each in (*before, *own, *after)]
        counts: dict[int, int] = {}
        for step in (1, -1):
            trial = size + min(step, 0)
            while 1 <= trial <= _AMPLE:
                sizes = dict.fromkeys(ROLES, _AMPLE) | {role: trial}
                outcome = _follow({each: [size] for each, size in sizes.items()}, part, targets, hardware)
                times = outcome.first_tokens if role == "prefill" else outcome.per_token
                limit = targets.first_token if role == "prefill" else targets.per_token
                counts[trial] = count = sum(time > limit for time in times[len(before) :][: len(own)])
                is_flat = count < _HOPELESS * len(own) / 9 and count >= counts.get(trial - 1, count + 1)
                if (not count or is_flat) if step == 1 else count >= _HOPELESS * len(own):
                    break
                trial += step
        found.append({each: count for each, count in counts.items() if count < _HOPELESS * len(own)})
        size = min(found[-1], default=size)
    return found


def _cheapest(misses: Sequence[Mapping[int, int]], price: float, start_seconds: float) -> list[int]:
    paths: dict[int, tuple[float, list[int]]] = {
        _AMPLE: (0.0, [])
    }  # by the last size. The first start is free
    largest = max(max(counts, default=1) for counts in misses)
    for counts in misses:
        reached = {}
        for size in range(min(counts, default=largest), largest + 1):
            cost, path = min(
                (cost + max(size - last, 0) * start_seconds, path) for last, (cost, path) in paths.items()
            )
            missed = counts.get(min(size, max(counts, default=0)), 0)
            reached[size] = cost + size * _WINDOW + price * missed, [*path, size]
        paths = reached
    return min(paths.values())[1]


def _follow(
    plan: Mapping[str, Sequence[int]], requests: Sequence[Request], targets: Targets, hardware: Hardware
) -> Outcome:
    def control(_: RouterState, now: float) -> Sizes:
        first, last = int(now // _WINDOW), int((now + hardware.start_seconds) // _WINDOW)
        return {role: max(sizes[first : last + 1], default=sizes[-1]) for role, sizes in plan.items()}

    first = {role: sizes[0] for role, sizes in plan.items()}
    return PaperService(requests, targets, hardware).run(first, control, is_measured=False)
