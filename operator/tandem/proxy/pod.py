"""An engine pod, as far as the scheduler needs to know it. No I/O."""

from typing import Final

import xxhash

from tandem.state import AdapterPhase, AdapterState, MemberState, Phase

_SMOOTHING: Final = 0.1


class Pod:
    def __init__(self, address: str) -> None:
        self.address = address
        self.salt = xxhash.xxh32_intdigest(address.encode()) >> 2 | 1  # for rendezvous hashing
        self.state = MemberState()  # the last one read
        self.reachable = False
        self.suspended = False  # it turned a request away, and gets none until its next `/state`
        self.ejected = False  # its engine fails requests: see router/ejection.py
        self.is_leaving = False  # its node is about to go
        self.missing_adapters: set[str] = set()  # learned from 404s, if its sidecar lists none
        self.load = 0  # requests on decode, prompt tokens on prefill: the last report and our own since
        self.usual_load = 0.0  # the mean over the last few seconds
        # For router/prediction.py.
        self.speed = 0.0  # prompt tokens a second; 0: not known
        self.queued_tokens = self.queued_at = 0.0  # the last report and our own since, and when that held

    def take_report(self, state: MemberState, own_requests: int, now: float) -> None:
        if self.missing_adapters and state.boot != self.state.boot:
            self.missing_adapters.clear()
        self.state = state
        self.load = state.queued_tokens if state.role == "prefill" else max(state.inflight, own_requests)
        self.usual_load += (self.load - self.usual_load) * _SMOOTHING
        if state.prompts:
            self.queued_tokens, self.queued_at = float(state.prompts.queued_tokens), now

    def version_of(self, adapter: str) -> str | None:
        """The one to ask for. None if it does not have the adapter, as far as is known."""
        if self.state.adapters is None:
            return None if adapter in self.missing_adapters else ""
        for each in self.state.adapters:
            if each.name == adapter and each.phase == AdapterPhase.LOADED:
                return each.version
        return None

    def has(self, adapter: str, version: str | None) -> bool:
        if self.state.adapters is None:
            return self.version_of(adapter) == version
        return version is not None and AdapterState(adapter, version) in self.state.adapters

    @property
    def usable(self) -> bool:
        return self.reachable and not self.suspended and self.state.phase == Phase.READY

    @property
    def hung(self) -> bool:
        return not self.reachable or self.state.phase == Phase.STALLED
