"""The scalers of all autoscaled services. Each poll of a router runs them, outside any reconcile."""

import time
from collections.abc import Sequence

from tandem.controller.router_poller import LoadListener
from tandem.kube.objects import Key, key_of
from tandem.plan.latency.forecast import start_seconds
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.autoscale import Scaler, policies
from tandem.plan.rollout.target import pool_size
from tandem.state import RouterState


class Autoscaler:
    def __init__(self) -> None:
        self._services: dict[Key, tuple[str, dict[str, Scaler]]] = {}

    def follow(self, snapshot: Snapshot) -> LoadListener | None:
        """The listener for this service's load, if it has one. A scaler starts from the count in status."""
        key, service = key_of(snapshot.resource), snapshot.accepted
        uid, earlier = self._services.pop(key, ("", {}))
        if service is None or service.spec.paused:
            return None
        scalers: dict[str, Scaler] = {}
        for role, policy in policies(service).items():
            kept = earlier.get(role) if uid == service.uid else None
            scalers[role] = (
                kept
                if kept and kept.policy == policy
                else Scaler(policy, pool_size(service, snapshot.status, role))
            )
            if policy.targets:
                scalers[role].start_seconds = start_seconds(snapshot.pods, role)
        if not scalers:
            return None
        self._services[key] = service.uid, scalers

        def listen(answers: Sequence[RouterState | None]) -> bool:
            before = [scaler.count for scaler in scalers.values()]
            for scaler in scalers.values():
                scaler.observe(answers, time.monotonic())
            return before != [scaler.count for scaler in scalers.values()]

        return listen

    def counts(self, key: Key) -> dict[str, int]:
        _, scalers = self._services.get(key, ("", {}))
        return {role: scaler.count for role, scaler in scalers.items()}

    def forget(self, key: Key) -> None:
        self._services.pop(key, None)
