"""How many replicas a pool's load calls for. Routers' reports and the time in, a count out."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from tandem.api.names import ROLES, Role
from tandem.api.service import Service
from tandem.plan.latency.forecast import Forecast
from tandem.plan.observe.routers import serving_members
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.target import pool_size
from tandem.state import MemberState, Phase, RouterState, Targets
from tandem.units import seconds

MEAN_OVER: Final = 5.0  # seconds
# A pool grows above the first share of its target and shrinks only to below the second, so it cannot flap.
GROW_ABOVE: Final = 1.1
SHRINK_TO: Final = 0.9
# The forecast for latency targets has its own margins, so a pool grows as soon as that passes its size.
SHRINK_TO_FORECAST: Final = 0.97
TARGET_KV_USE: Final = 0.8
TARGET_SLOT_USE: Final = 0.75
DEFAULT_TARGET_TOKENS: Final = 8192


@dataclass(frozen=True)
class Policy:
    role: str
    least: int
    most: int
    delay: float
    requests: int | None = None  # a replica's target
    tokens: int = DEFAULT_TARGET_TOKENS
    slots: int | None = None  # where the spec states them
    targets: Targets | None = None  # unless the pool states a target of its own


def policies(service: Service) -> dict[Role, Policy]:
    return {
        role: Policy(
            role,
            scale.min,
            scale.max,
            seconds(scale.scale_down_delay),
            scale.target_requests,
            scale.target_tokens or pool.batching.max_tokens or DEFAULT_TARGET_TOKENS,
            pool.batching.max_sequences,
            None if scale.target_requests or scale.target_tokens else service.targets,
        )
        for role in service.roles
        if (scale := (pool := service.pool(role)).autoscale)
    }


def next_sizes(snapshot: Snapshot) -> dict[str, int | None]:
    """The count to record for each pool, by role. A refused spec changes none."""
    service, status = snapshot.accepted, snapshot.status
    return {
        role: snapshot.autoscaled.get(role, pool_size(service, status, role))
        if service
        else status.pool(role).desired
        for role in ROLES
    }


class Scaler:
    """One pool's count. It includes replicas that still load, so load that waits for them adds no more."""

    def __init__(self, policy: Policy, count: int) -> None:
        self.policy, self.count = policy, count
        self._recent: deque[tuple[float, float]] = deque()  # when, and the load in replicas
        self._peaks: deque[tuple[float, int]] = deque()  # when, and a count that has not been needed since
        self._requests: dict[str, int] = {}  # by router
        self._forecast = Forecast(policy.role, policy.targets) if policy.targets else None
        self.start_seconds = 0.0  # of a new replica

    def observe(self, answers: Sequence[RouterState | None], now: float) -> None:
        """`answers` has one entry for each router, and None for one that did not answer."""
        policy, routers = self.policy, [answer for answer in answers if answer]
        earlier, self._requests = self._requests, {router.pod: router.requests for router in routers}
        members = serving_members(routers)
        own = [member for member in members if member.role == policy.role]
        is_active = any(member.inflight for member in members if member.role == "decode") or any(
            router.inflight or router.held or router.requests != earlier.get(router.pod, router.requests)
            for router in routers
        )

        self._recent.append((now, _load(policy, own, sum(router.held for router in routers))))
        while self._recent[0][0] <= now - MEAN_OVER:
            self._recent.popleft()
        load = sum(sample for _, sample in self._recent) / len(self._recent)

        foreseen = self._forecast.replicas(routers, self.start_seconds, now) if self._forecast else None
        if foreseen is not None and policy.role == "prefill":
            load = 0.0  # the forecast knows how long a queue the target allows
        foreseen = (foreseen or 0.0) if is_active else 0.0

        needed = max(
            math.ceil(max(load / SHRINK_TO, foreseen / SHRINK_TO_FORECAST)), int(is_active), policy.least
        )
        ejected = _ejected(routers, policy.role)  # these carry none of the load
        if max(load / GROW_ABOVE, foreseen) > max(self.count - ejected, 0) or (is_active and not self.count):
            self.count = min(max(math.ceil(max(load, foreseen)) + ejected, self.count, 1), policy.most)
        # No reading is no proof of no load. Nor does a pool go back to zero while it wakes.
        has_reports = bool(own) and len(routers) == len(answers) and earlier.keys() == self._requests.keys()
        # And a ReplicaSet might remove a sound pod rather than an ejected one.
        if not has_reports or ejected or _is_any_silent(routers, policy.role):
            needed = self.count
        self.count = min(self.count, self._peak(needed, now))

    def _peak(self, needed: int, now: float) -> int:
        while self._peaks and self._peaks[-1][1] <= needed:
            self._peaks.pop()
        self._peaks.append((now, needed))
        while self._peaks[0][0] < now - self.policy.delay:
            self._peaks.popleft()
        return self._peaks[0][1]


def _ejected(routers: Sequence[RouterState], role: str) -> int:
    views = (view for router in routers for view in router.members if view.ejected and view.reachable)
    return len(
        {view.state.pod for view in views if (view.state.role, view.state.phase) == (role, Phase.READY)}
    )


def _is_any_silent(routers: Sequence[RouterState], role: str) -> bool:
    views = [view for router in routers for view in router.members if view.state.role == role]
    answered = {view.state.pod for view in views if view.reachable}
    return any(view.state.phase == Phase.READY and view.state.pod not in answered for view in views)


def _requests(member: MemberState) -> int:
    """Less the probe that a sidecar sends to an idle engine, which would keep the pool awake."""
    return max(member.running + member.waiting - (not member.inflight), 0)


def _load(policy: Policy, members: Sequence[MemberState], held: int) -> float:
    """In replicas at their target."""
    requests = sum(map(_requests, members))
    if policy.role == "prefill":
        by_tokens = sum(member.queued_tokens for member in members) / policy.tokens
        return max(by_tokens, requests / policy.requests if policy.requests else 0)
    slots = policy.slots or min((member.slots for member in members if member.slots), default=0)
    target = policy.requests or (slots and max(slots * TARGET_SLOT_USE, 1))
    # Some engines count the cache of finished requests as in use.
    by_cache = sum(member.kv_usage for member in members if _requests(member)) / TARGET_KV_USE
    return max((requests + held) / target if target else 0, by_cache)
