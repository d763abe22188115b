"""Which pod of a pool would compute a prompt soonest, and whether decode should do so itself. No I/O.

    cost = the wait for the prompts that are queued there
         + this prompt's uncached tokens, at that pod's speed
         + those tokens `_WORK_WEIGHT` more times, at the pool's speed

The last term stands for later requests: work that a cache would have saved delays them, and evicts their
prefixes. Sidecars report their queues and timings (sidecar/prompt_queue.py), and a router adds what it has
sent since.
"""

from collections.abc import Sequence
from typing import Final

from tandem.curves import seconds_at
from tandem.proxy.pod import Pod
from tandem.proxy.prompt.hashes import Prompt
from tandem.proxy.router import affinity
from tandem.proxy.router.index import PrefixIndex
from tandem.proxy.router.table import MANY_SLOTS, Candidates

_WORK_WEIGHT: Final = 9.0
_PRIOR_SECONDS: Final = 2.0  # a pod with less timed work than this is taken to be mostly like its pool
_MIN_TIMED_SECONDS: Final = 0.01
# Costs count as equal if they differ by less than the error of the estimates: the greater of these two.
_ERROR_SECONDS: Final = 0.05
_ERROR_SHARE: Final = 0.1  # of the prompt's own time


class Speeds:
    """Of a pool's pods, in prompt tokens a second."""

    def __init__(self, mean: float, fastest: float) -> None:
        self.mean, self.fastest = mean, fastest


def learn_speeds(pods: Sequence[Pod]) -> Speeds | None:
    """Also sets each pod's own. None while nothing is timed, or if a sidecar does not report its queue."""
    reports = [pod.state.prompts for pod in pods if pod.state.prompts is not None]
    tokens = sum([report.timed_tokens for report in reports])
    seconds = sum([report.timed_seconds for report in reports])
    if len(reports) < len(pods) or seconds < _MIN_TIMED_SECONDS or tokens <= 0:
        return None
    mean = tokens / seconds
    for pod, report in zip(pods, reports, strict=True):
        pod.speed = (report.timed_tokens + mean * _PRIOR_SECONDS) / (report.timed_seconds + _PRIOR_SECONDS)
    return Speeds(mean, max([pod.speed for pod in pods]))


def add_prompt(pod: Pod, uncached: int, now: float) -> None:
    pod.queued_tokens, pod.queued_at = _queued_tokens(pod, now) + uncached, now


def soonest(
    usual: Pod, candidates: Candidates, index: PrefixIndex, speeds: Speeds, prompt: Prompt, now: float
) -> Pod:
    """`usual`, unless another pod clearly costs less and has room for one more answer."""
    uncached = prompt.tokens - prompt.tokens_in(index.cached_bytes(prompt, usual.state.boot))
    own, error = (
        _cost(usual, uncached, speeds, now),
        max(_ERROR_SECONDS, _ERROR_SHARE * uncached / speeds.mean),
    )
    least = prompt.tokens - prompt.tokens_in(index.longest_bytes(prompt))
    if own <= least / speeds.fastest + _WORK_WEIGHT * least / speeds.mean + error:
        return usual  # no pod can cost much less, so a large pool need not be gone through
    cached, fair_load = index.cached_by_engine(prompt), affinity.fair_load(candidates.pods)
    costs: dict[Pod, float] = {usual: own}
    for pod in candidates.pods:
        length = cached.get(pod.state.boot, 0)
        if _can_take_answer(pod, affinity.excess_load(pod, candidates, 1, prompt, length), fair_load):
            costs[pod] = _cost(pod, prompt.tokens - prompt.tokens_in(length), speeds, now)
    limit = min(costs.values()) + error
    if own <= limit:
        return usual
    # By the whole prompt, so that routers with one view do not all take the same idle pod.
    return affinity.rendezvous([pod for pod, cost in costs.items() if cost <= limit], prompt.state)


def is_decode_sooner(
    prompt: Prompt, decode: Pod, on_decode: int, prefill: Pod, on_prefill: int, speeds: Speeds, now: float
) -> bool:
    """Whether a hand-off clearly costs more than it saves. The counts are the uncached tokens on each pod.

    A prompt that decode computes holds up each of its streams for as long, so that time counts for each.
    """
    queued = _queued_tokens(prefill, now)
    if not (queued or decode.load):
        return False  # an idle pair loses little, and its user wants to see KV move
    timings = decode.state.timings
    transfer = seconds_at(timings.transfers, prompt.tokens) if timings else 0.0
    remote = (queued + on_prefill) / (prefill.speed or speeds.mean) + transfer
    local = (_queued_tokens(decode, now) + on_decode * (1 + decode.load)) / (decode.speed or speeds.mean)
    return local + max(_ERROR_SECONDS, _ERROR_SHARE * remote) < remote


def _can_take_answer(pod: Pod, excess_load: int, fair_load: float) -> bool:
    has_slot = pod.load < (pod.state.slots or MANY_SLOTS)
    return pod.state.role == "prefill" or (has_slot and excess_load <= fair_load)


def _queued_tokens(pod: Pod, now: float) -> float:
    return max(pod.queued_tokens - (now - pod.queued_at) * pod.speed, 0.0)


def _cost(pod: Pod, uncached: int, speeds: Speeds, now: float) -> float:
    own_time = (_queued_tokens(pod, now) + uncached) / (pod.speed or speeds.mean)
    return own_time + _WORK_WEIGHT * uncached / speeds.mean
