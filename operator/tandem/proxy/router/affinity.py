"""Where a prompt goes by what pods have cached, and by their load. No I/O.

The pod that has been sent the longest prefix wins, unless it is overloaded. With none, it is a lightly loaded
pod that every router would choose for this prompt.

A pod is overloaded when it has `_LIGHT_LOAD` requests or more, and exceeds a limit. All counts shrink on
engines with few slots, where a little more load already means a wait.

| The request | Limit |
| --- | --- |
| Continues a conversation | 1.25 x the mean load + 10 |
| Shares only a prefix, such as a system prompt | 1.25 x the mean load + 4 |
| The same, while the pod's KV cache is 80% full and another's under 40% | 1.25 x the mean, at any load |
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import Final

from tandem.proxy.pod import Pod
from tandem.proxy.prompt.hashes import Prompt
from tandem.proxy.router.index import PrefixIndex
from tandem.proxy.router.table import Candidates

_LOAD_FACTOR: Final = 1.25
# In requests. Copying a shared prefix to one more pod pays for itself; moving a conversation never does.
_SLACK: Final = 4
_CONVERSATION_SLACK: Final = 10
_LIGHT_LOAD: Final = 14  # a batch this small slows nobody, whatever the others carry
_FULL_KV: Final = 0.8  # a few long prompts reach this, and the next would wait for blocks
_USUAL_LOAD_WEIGHT: Final = 3
_SHORTEST_MATCH: Final = 256  # bytes
_MASK: Final = (1 << 30) - 1

_load: Final = attrgetter("load")


def pick(candidates: Candidates, index: PrefixIndex, prompt: Prompt, unit: int) -> Pod:
    """`unit` is the load that one request makes."""
    pods = candidates.pods
    limit = -1.0  # summed only when needed, since most pods are lightly loaded
    for pod, length in _matches(candidates, index, prompt):
        excess = excess_load(pod, candidates, unit, prompt, length)
        if excess > 0 and limit < 0:
            limit = fair_load(pods)
        if excess <= 0 or excess <= limit:
            return pod
    # A known root that is not worth following would put all that share it in one cache.
    is_passed_over = limit < 0 and any(each.boot in candidates.by_boot for each in index.holders(prompt.root))
    is_minor = is_passed_over or prompt.root_end < _SHORTEST_MATCH
    return rendezvous(pods, prompt.first_turn if is_minor else prompt.root)


def _matches(candidates: Candidates, index: PrefixIndex, prompt: Prompt) -> Iterator[tuple[Pod, int]]:
    """For each prefix that is worth following, the longest first: its least loaded holder, and its length."""
    shortest = min(prompt.first_turn_end, max(_SHORTEST_MATCH, prompt.size // 8))
    for at in range(len(prompt.hashes) - 1, -1, -1):
        if prompt.ends[at] < shortest:
            return
        best: Pod | None = None
        for holder in index.holders(prompt.hashes[at]):
            pod = candidates.by_boot.get(holder.boot)
            if pod and (best is None or pod.load < best.load):
                best = pod
        if best:
            yield best, prompt.ends[at]


def fair_load(pods: list[Pod]) -> float:
    return _LOAD_FACTOR * sum([pod.load for pod in pods]) / len(pods)


def excess_load(pod: Pod, candidates: Candidates, unit: int, prompt: Prompt, cached_bytes: int) -> int:
    """The pod's load less its slack: the figure that must not exceed `fair_load`."""
    slots, is_conversation = candidates.slots, prompt.first_turn_end <= cached_bytes < prompt.size
    if not is_conversation and _is_short_of_kv(pod, candidates.pods):
        return pod.load
    if pod.load < min(_LIGHT_LOAD, slots * 7 // 16):
        return 0
    slack = min(_CONVERSATION_SLACK, slots // 2) if is_conversation else min(_SLACK, slots // 4)
    return pod.load - unit * slack


def _is_short_of_kv(pod: Pod, pods: list[Pod]) -> bool:
    """While another has plenty. Where all are short, moving a prompt would only lose its cache hit."""
    return pod.state.kv_usage >= _FULL_KV and any(each.state.kv_usage < _FULL_KV / 2 for each in pods)


def least_loaded(candidates: Candidates, turn: int) -> Pod:
    pods = candidates.pods
    start = (turn + 1) % len(pods)  # or light traffic would all land on the first pod
    if not pods[start].load:
        return pods[start]
    return min(pods[start:] + pods[:start], key=_load)


def rendezvous(pods: list[Pod], prefix: int) -> Pod:
    """Rendezvous hashing among the less loaded pods, so that routers agree on a prompt that nobody has."""
    # A busy pod's cache turns over fast, also if it has a quiet moment just now.
    loads = [pod.load + _USUAL_LOAD_WEIGHT * pod.usual_load for pod in pods]
    least, key = min(loads), prefix & _MASK | 1
    cap = max(least, (least + sum(loads) / len(loads)) / 2)  # rounding can put the mean below the least
    scores = [pod.salt * key & _MASK if load <= cap else -1 for pod, load in zip(pods, loads, strict=True)]
    return pods[scores.index(max(scores))]
