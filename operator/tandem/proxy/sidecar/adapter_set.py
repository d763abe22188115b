"""Which live adapter an engine is to load or unload next, and what to say of each. No I/O.

A changed adapter is loaded beside its earlier version. That one serves until the new one does, and stays for
a while after, since the other end of a pair may be later.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import Final

from tandem.state import AdapterPhase, AdapterState, LiveAdapter

OVERLAP_SECONDS: Final = 120.0  # longer than a kubelet takes to refresh the settings
_FIRST_RETRY: Final = 15.0
_LAST_RETRY: Final = 900.0  # an engine does nothing else while it tries


@dataclass(frozen=True)
class _Failure:
    detail: str
    wait: float
    due: float
    is_harmful: bool


class AdapterSet:
    def __init__(self) -> None:
        # The latest last, each with the time since which a later version has stood in for it.
        self._loaded: dict[AdapterState, float | None] = {}
        self._failures: dict[LiveAdapter, _Failure] = {}  # they outlive a run, which they may have ended

    def begin_run(self, found: Iterable[AdapterState]) -> None:
        self._loaded = dict.fromkeys(found)

    def to_load(self, wanted: Sequence[LiveAdapter], now: float) -> LiveAdapter | None:
        self._failures = {each: self._failures[each] for each in wanted if each in self._failures}
        missing = [each for each in wanted if _loaded(each) not in self._loaded]
        due = (each for each in missing if each not in self._failures or now >= self._failures[each].due)
        return min(due, key=lambda each: each in self._failures, default=None)

    def to_unload(self, wanted: Sequence[LiveAdapter], now: float) -> AdapterState | None:
        current = {each.name: _loaded(each) for each in wanted}
        for each, since in self._loaded.items():
            successor = current.get(each.name)
            is_replaced = successor != each and successor in self._loaded
            if successor is None or (is_replaced and since is not None and now - since >= OVERLAP_SECONDS):
                return each
            self._loaded[each] = (now if since is None else since) if is_replaced else None
        return None

    def loaded(self, adapter: LiveAdapter) -> None:
        self._loaded[_loaded(adapter)] = None
        self._failures.pop(adapter, None)

    def failed(self, adapter: LiveAdapter, detail: str, now: float, *, is_harmful: bool) -> None:
        """One that took its engine down gets a single further try, since that may have been chance."""
        last = self._failures.get(adapter)
        wait = min(2 * last.wait, _LAST_RETRY) if last else _FIRST_RETRY
        if is_harmful:
            wait = inf if last and last.is_harmful else _LAST_RETRY
        self._failures[adapter] = _Failure(detail, wait, now + wait, is_harmful)

    def unloaded(self, adapter: AdapterState) -> None:
        self._loaded.pop(adapter, None)

    def report(self, wanted: Sequence[LiveAdapter]) -> tuple[AdapterState, ...]:
        first = [self._state(each) for each in wanted]
        names = {each.name for each in wanted}
        earlier = [each for each in reversed(self._loaded) if each.name in names]
        return tuple(dict.fromkeys([*first, *earlier]))

    def _state(self, adapter: LiveAdapter) -> AdapterState:
        if _loaded(adapter) in self._loaded:
            return _loaded(adapter)
        if failure := self._failures.get(adapter):
            return AdapterState(adapter.name, adapter.version, AdapterPhase.FAILED, failure.detail)
        return AdapterState(adapter.name, adapter.version, AdapterPhase.LOADING)


def _loaded(adapter: LiveAdapter) -> AdapterState:
    return AdapterState(adapter.name, adapter.version)
