"""How many replicas would meet each latency target, as a fraction. None where that cannot be said.

First token. The pool that computes prompts is a queue with `n` servers, which the prompts keep `work` busy.
A prompt misses if it waits longer than its slack: the target, less its own time and its transfer.

    P(wait > slack) = P(wait) * exp(-slack * (n - work) / mean residual time)

`P(wait)` is Sakasegawa's approximation of Erlang's. Bursts and cache affinity lengthen real queues, so the
residual time is stretched by how much longer the waits are than this predicts.

Per token. A step's time is a line in the size of the batch, through the present point and a distant one.
That gives the largest batch that meets the target, and Little's law gives the streams that are to be held.
"""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

from tandem.plan.latency.profile import Profile, PromptSize, ratio

SHARE: Final = 0.9  # of requests, which should meet a target
_BUDGET_USED: Final = 0.5  # of the misses that are allowed. The other target needs some too
_MIN_MISSES: Final = 0.01
_MAX_STRETCH: Final = 2.0
# Margins: load swings faster than replicas start, and beyond a pool's capacity every request misses.
_MAX_BUSY: Final = 0.75
_BATCH_USED: Final = 0.8
_MAX_SUPPRESSED: Final = 1.1
_DISTANT: Final = 1.5  # batches that differ by less than this factor give no slope
_MIN_REQUESTS: Final = 3


class StepLine(NamedTuple):
    fixed: float  # seconds
    per_request: float


def best_first_token(profile: Profile) -> float | None:
    """What nine requests in ten would see with no queue at all."""
    if profile.traffic.first_tokens < _MIN_REQUESTS:
        return None
    below = 0.0
    for each in sorted(profile.prompts, key=lambda each: each.compute + each.transfer):
        below += each.share
        if below >= SHARE:
            return each.compute + each.transfer
    return None


def best_per_token(profile: Profile) -> float | None:
    """With a replica for each stream."""
    line = step_line(profile)
    return line.fixed + line.per_request if line else None


def replicas_for_first_token(profile: Profile) -> float | None:
    target, best, work = profile.targets.first_token, best_first_token(profile), profile.prompt_work
    if best is None or best > target or not work:
        return None
    within = [each for each in profile.prompts if each.compute + each.transfer <= target]
    allowed = max((sum(each.share for each in within) - SHARE) * _BUDGET_USED, _MIN_MISSES)
    residual = _residual_seconds(profile) * _stretch(profile)
    low, high = work, 2 * work + 10
    while high - low > 0.01:
        middle = (low + high) / 2
        is_enough = _late_share(within, target, middle, work, residual) <= allowed
        low, high = (low, middle) if is_enough else (middle, high)
    return max(high, work / _MAX_BUSY)


def replicas_for_per_token(profile: Profile) -> float | None:
    target, line, traffic = profile.targets.per_token, step_line(profile), profile.traffic
    if line is None or line.fixed + line.per_request > target:
        return None
    if not line.per_request:
        return 0.0
    batch = max((target - line.fixed) / line.per_request * _BATCH_USED, 1.0)
    streams = traffic.answer_tokens_per_second * (line.fixed + line.per_request * batch)
    # Clients that wait for each answer send more as answers get faster, so their streams do not get fewer.
    # Other clients' do, so that counts only in part.
    running = sum(min(member.running, member.inflight) for member in profile.decode.members)
    return min(max(streams, running), streams * _MAX_SUPPRESSED) / batch


def step_line(profile: Profile) -> StepLine | None:
    batch, seconds = profile.decode.step
    if not batch:
        return None
    points = profile.decode.curve("steps")
    distant = [(x, y) for x, y in (*points[:1], *points[-1:]) if max(x / batch, batch / x) >= _DISTANT]
    if not distant:
        return StepLine(0.0, seconds / batch)  # the most that more replicas could help; they will show more
    slope = (seconds - distant[0][1]) / (batch - distant[0][0])
    slope = min(max(slope, 0.0), seconds / batch)
    return StepLine(seconds - slope * batch, slope)


def _residual_seconds(profile: Profile) -> float:
    """The mean time that is left of a prompt that is being computed."""
    mean = profile.compute_seconds
    squares = sum(each.share * each.compute**2 for each in profile.prompts)
    shared = ratio(profile.prompt_work, profile.traffic.requests_per_second * mean)
    return ratio(squares, 2 * mean) * shared


def _stretch(profile: Profile) -> float:
    replicas, work = len(profile.prompt_pool.members), profile.prompt_work
    if work >= replicas:
        return 1.0  # the load itself explains any wait
    predicted = _wait_share(replicas, work) * _residual_seconds(profile) / (replicas - work)
    # Waits that are short beside the prompts' own time are lost in the error of that.
    noise = profile.compute_seconds / 2
    return min(max(ratio(profile.queue_seconds + noise, predicted + noise), 1.0), _MAX_STRETCH)


def _wait_share(replicas: float, work: float) -> float:
    return math.pow(work / replicas, math.sqrt(2 * (replicas + 1)) - 1)


def _late_share(
    prompts: Sequence[PromptSize], target: float, replicas: float, work: float, residual: float
) -> float:
    decay = (replicas - work) / residual
    late = sum(each.share * math.exp((each.compute + each.transfer - target) * decay) for each in prompts)
    return _wait_share(replicas, work) * late
