"""Which latency targets each service misses. Each poll of a router updates it, outside any reconcile."""

import time
from collections.abc import Sequence
from typing import Final

from tandem.api.service import Service
from tandem.controller.router_poller import LoadListener
from tandem.kube.objects import Key, key_of
from tandem.plan.latency.misses import Misses
from tandem.plan.latency.profile import Profile
from tandem.plan.observe.finding import Finding
from tandem.plan.observe.snapshot import Snapshot
from tandem.state import RouterState

_EVERY: Final = 5.0  # seconds


class _Watch:
    def __init__(self, service: Service, warnings: Sequence[str]) -> None:
        self.service = service
        self.misses = Misses(service, warnings, time.monotonic())  # those on record stand after a restart
        self._due = 0.0

    def listen(self, answers: Sequence[RouterState | None]) -> bool:
        routers, targets = [answer for answer in answers if answer], self.service.targets
        if not targets or len(routers) < len(answers) or time.monotonic() < self._due:
            return False
        self._due, before = time.monotonic() + _EVERY, self.misses.findings
        self.misses.observe(Profile.of(routers, targets), time.monotonic())
        return self.misses.findings != before


class TargetWatcher:
    def __init__(self) -> None:
        self._services: dict[Key, _Watch] = {}

    def follow(self, snapshot: Snapshot) -> LoadListener | None:
        key, service = key_of(snapshot.resource), snapshot.accepted
        watch = self._services.pop(key, None)
        if not (service and service.targets):
            return None
        if watch is None or (watch.service.uid, watch.service.targets) != (service.uid, service.targets):
            watch = _Watch(service, snapshot.status.warnings)
        self._services[key] = watch
        return watch.listen

    def findings(self, key: Key) -> Sequence[Finding]:
        watch = self._services.get(key)
        return watch.misses.findings if watch else ()

    def forget(self, key: Key) -> None:
        self._services.pop(key, None)
