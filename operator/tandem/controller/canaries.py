"""What each side of a canary has served. Each poll of a router updates it, outside any reconcile."""

import time
from collections.abc import Sequence
from typing import Final

from tandem.controller.router_poller import LoadListener
from tandem.kube.objects import Key, key_of
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.canary.comparison import total
from tandem.state import CanaryTraffic, RouterState

_EVERY: Final = 5.0  # seconds. Each new sum is a write of status


class _Watch:
    def __init__(self, attempt: str) -> None:
        self.attempt, self._due = attempt, 0.0
        self.traffic: CanaryTraffic | None = None

    def listen(self, answers: Sequence[RouterState | None]) -> bool:
        if None in answers or time.monotonic() < self._due:
            return False
        self._due, before = time.monotonic() + _EVERY, self.traffic
        self.traffic = total((each.canary for each in answers if each and each.canary), self.attempt)
        return self.traffic != before


class CanaryWatcher:
    def __init__(self) -> None:
        self._services: dict[Key, _Watch] = {}

    def follow(self, snapshot: Snapshot) -> LoadListener | None:
        key, rollout = key_of(snapshot.resource), snapshot.status.rollout
        watch = self._services.pop(key, None)
        if not (rollout and rollout.canary and rollout.canary.is_open):
            return None
        self._services[key] = watch if watch and watch.attempt == rollout.attempt else _Watch(rollout.attempt)
        return self._services[key].listen

    def traffic(self, key: Key) -> CanaryTraffic | None:
        watch = self._services.get(key)
        return watch.traffic if watch else None

    def forget(self, key: Key) -> None:
        self._services.pop(key, None)
