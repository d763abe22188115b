"""Which decode pod, and which prefill pod, get a request. No I/O, and `schedule` changes nothing.

For each of the two pools:

1. Filter: the pods that can take a request (table.py), less those that this one has failed on.
2. Pick by what they have cached, and by their load (affinity.py).
3. In the pool that computes the prompt, take another pod if that is clearly sooner (prediction.py).

Decode computes the prompt itself if that is clearly sooner, unless `minPromptTokens` is stated.

The policy `leastLoad`, and any request without a prompt, takes the lowest load.

Whoever acts on a decision calls `record_load`, and `record_prompt` once the pod has accepted the request.
With these three functions, a trace can be replayed.
"""

from collections.abc import Sequence
from typing import Final

from tandem.proxy.pod import Pod
from tandem.proxy.prompt.hashes import Prompt
from tandem.proxy.router import affinity, prediction
from tandem.proxy.router.index import PrefixIndex
from tandem.proxy.router.prediction import Speeds
from tandem.proxy.router.table import Candidates, Table
from tandem.state import Settings

# What was decided about prefill; also the `prefill` label of the dispatch counter.
CHOSEN: Final = "chosen"
NOT_NEEDED: Final = "not_needed"
DECODE_SOONER: Final = "decode_sooner"
NONE_USABLE: Final = "none_usable"

_SMALLEST_PREFILL_UNIT: Final = 512  # tokens


class History:
    """What has been sent to one pool, and how fast it has been."""

    def __init__(self) -> None:
        self.index = PrefixIndex()
        self.requests = 0  # so that pods with equal load take turns
        self.speeds: Speeds | None = None

    def follow(self, pods: Sequence[Pod], settings: Settings) -> None:
        """Learns from the latest reports of the pods that serve."""
        self.speeds = prediction.learn_speeds(pods)
        for pod in pods:
            state = pod.state
            # What leaves the device for another tier is still worth going back for.
            if state.cache_tokens and not (state.offloaded_bytes or settings.external_cache):
                self.index.forget_evicted(state.boot, state.written_tokens, state.cache_tokens)


class Snapshot:
    """All that a decision depends on, besides the request."""

    def __init__(self, table: Table, decode: History, prefill: History, settings: Settings) -> None:
        self.table, self.decode, self.prefill, self.settings = table, decode, prefill, settings
        self.now = 0.0


class Decision:
    def __init__(self, decode: Pod, cached_tokens: int) -> None:
        self.decode = decode
        self.cached_tokens = cached_tokens  # of the prompt, on that pod, by estimate
        self.prefill: Pod | None = None
        self.prefill_choice = ""  # empty where prefill was not considered
        # Of the prompt, on the pod that is to compute it. 0 with no prompt.
        self.uncached_tokens = 0


def schedule(
    snapshot: Snapshot, prompt: Prompt | None, excluded: Sequence[Pod] = (), *, skip_prefill: bool = False
) -> Decision | None:
    """None if no decode pod can take the request. `skip_prefill` holds only for one that can serve alone."""
    candidates, history = snapshot.table.decode.without(excluded), snapshot.decode
    if not candidates.pods:
        return None
    if prompt and prompt.size:
        computes = skip_prefill or not snapshot.table.prefill
        pod = _pick(candidates, history, snapshot, prompt, 1, computes=computes)
        decision = Decision(pod, _cached_tokens(history, prompt, pod))
        decision.uncached_tokens = max(prompt.tokens - decision.cached_tokens, 1)
    else:
        decision = Decision(affinity.least_loaded(candidates, history.requests), 0)
    if prompt and (decision.decode.state.needs_prefill or not skip_prefill):
        _add_prefill(decision, snapshot, prompt)
    return decision


def record_load(snapshot: Snapshot, decision: Decision) -> None:
    """Notes that the request is being sent. Take 1 off decode's load again when it has ended."""
    decision.decode.load += 1
    snapshot.decode.requests += 1
    if not decision.uncached_tokens:
        return
    prediction.add_prompt(decision.prefill or decision.decode, decision.uncached_tokens, snapshot.now)
    if decision.prefill:
        decision.prefill.load += decision.uncached_tokens  # until its next report
        snapshot.prefill.requests += 1


def record_prompt(snapshot: Snapshot, prompt: Prompt, decision: Decision) -> None:
    snapshot.decode.index.record(prompt, decision.decode.state.boot)
    if decision.prefill:
        snapshot.prefill.index.record(prompt, decision.prefill.state.boot)


def _add_prefill(decision: Decision, snapshot: Snapshot, prompt: Prompt) -> None:
    candidates, settings = snapshot.table.prefill_for(decision.decode), snapshot.settings
    is_long = prompt.tokens - decision.cached_tokens >= settings.min_prompt_tokens
    if not candidates.pods:
        decision.prefill_choice = NONE_USABLE
    elif not (prompt.size and (is_long or decision.decode.state.needs_prefill)):
        decision.prefill_choice = NOT_NEEDED
    else:
        unit = max(prompt.tokens, _SMALLEST_PREFILL_UNIT)
        pod = _pick(candidates, snapshot.prefill, snapshot, prompt, unit, computes=True)
        uncached = max(prompt.tokens - _cached_tokens(snapshot.prefill, prompt, pod), 1)
        if _is_decode_sooner(decision, pod, uncached, snapshot, prompt):
            decision.prefill_choice = DECODE_SOONER
        else:
            decision.prefill_choice, decision.prefill, decision.uncached_tokens = CHOSEN, pod, uncached


def _is_decode_sooner(
    decision: Decision, pod: Pod, uncached: int, snapshot: Snapshot, prompt: Prompt
) -> bool:
    settings, speeds, decode = snapshot.settings, snapshot.prefill.speeds, decision.decode
    is_stated = settings.min_prompt_tokens or settings.always_hand_off or settings.policy == "leastLoad"
    if is_stated or speeds is None or decode.state.needs_prefill:
        return False
    return prediction.is_decode_sooner(
        prompt, decode, decision.uncached_tokens, pod, uncached, speeds, snapshot.now
    )


def _pick(
    candidates: Candidates, history: History, snapshot: Snapshot, prompt: Prompt, unit: int, *, computes: bool
) -> Pod:
    """`unit` is the load that one request makes. `computes`: the pod would have to compute the prompt."""
    if len(candidates.pods) == 1:
        return candidates.pods[0]
    if snapshot.settings.policy == "leastLoad":
        return affinity.least_loaded(candidates, history.requests)
    pod = affinity.pick(candidates, history.index, prompt, unit)
    if computes and history.speeds:
        return prediction.soonest(pod, candidates, history.index, history.speeds, prompt, snapshot.now)
    return pod


def _cached_tokens(history: History, prompt: Prompt, pod: Pod) -> int:
    return prompt.tokens_in(history.index.cached_bytes(prompt, pod.state.boot))
