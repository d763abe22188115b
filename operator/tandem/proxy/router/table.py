"""The scheduler's filter: which pods can be sent a request at all. No I/O.

Of a request it depends only on its side of a canary and its adapter. So it is worked out once for each of
those, and again after a change among the pods.
"""

from collections.abc import Iterable, Sequence
from typing import Final

from tandem.proxy.pod import Pod
from tandem.state import Verdict, decode_can_serve

MANY_SLOTS: Final = 1024  # of an engine that does not say


class Candidates:
    """The pods of one pool that can take a request."""

    def __init__(self, pods: Sequence[Pod]) -> None:
        self.pods = list(pods)
        self.by_boot = {pod.state.boot: pod for pod in pods}
        self.slots = min((pod.state.slots for pod in pods if pod.state.slots), default=MANY_SLOTS)

    def without(self, excluded: Sequence[Pod]) -> "Candidates":
        return Candidates([pod for pod in self.pods if pod not in excluded]) if excluded else self


class Table:
    def __init__(self, pods: Iterable[Pod], left_out: Sequence[Pod] = (), adapter: str = "") -> None:
        everyone, self._adapter = sorted(pods, key=lambda pod: pod.address), adapter
        usable = [pod for pod in everyone if pod.usable and pod not in left_out]
        proven = {
            pair.boot
            for pod in everyone
            if pod.reachable
            for pair in pod.state.pairs
            if pair.verdict == Verdict.PROVEN
        }
        self.prefill = [pod for pod in usable if pod.state.role == "prefill" and pod.state.boot in proven]
        self._for_decode: dict[Pod, Candidates] = {}
        decodes = [pod for pod in usable if pod.state.role == "decode" and self._can_serve(pod)]
        decodes = [pod for pod in decodes if not pod.ejected] or decodes
        decodes = [pod for pod in decodes if not pod.is_leaving] or decodes
        # In a rollout, a new KV key waits for its proof, unless that would leave all the load to a few pods.
        unproven = {pod.state.kv_key for pod in usable if pod.state.role == "prefill"}
        unproven -= {pod.state.kv_key for pod in self.prefill}
        trusted = [pod for pod in decodes if pod.state.kv_key not in unproven]
        self.decode = Candidates(trusted if 2 * len(trusted) >= len(decodes) else decodes)

    def _can_serve(self, decode: Pod) -> bool:
        needs_prefill = decode.state.needs_prefill  # only then is it worth looking for one
        return decode_can_serve(
            needs_prefill, has_prefill=needs_prefill and bool(self.prefill_for(decode).pods)
        )

    def prefill_for(self, decode: Pod) -> Candidates:
        """Both engines must have moved KV, with some peer, and not have failed with each other."""
        if decode not in self._for_decode:
            pairs, kv_key = decode.state.pairs, decode.state.kv_key
            unfit = {pair.boot for pair in pairs if pair.verdict != Verdict.PROVEN}
            peers = self.prefill if len(unfit) < len(pairs) else []
            if self._adapter:
                version = decode.version_of(self._adapter)
                peers = [pod for pod in peers if pod.has(self._adapter, version)]
            self._for_decode[decode] = Candidates(
                [pod for pod in peers if pod.state.kv_key == kv_key and pod.state.boot not in unfit]
            )
        return self._for_decode[decode]
