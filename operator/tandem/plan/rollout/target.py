"""Where a service is heading: to the spec's revisions, or back to the last good ones.

It follows from spec and status alone. So a rollback or a new size takes effect only once status holds it,
and an operator that stops at any moment goes on toward the same target.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tandem.api import names
from tandem.api.service import Service
from tandem.api.status import CanaryPhase, CanaryStatus, Status
from tandem.plan.rollout.counts import PoolRevision, PoolTarget
from tandem.render.revision import revision
from tandem.units import seconds


@dataclass(frozen=True)
class CanaryTarget:
    """While a canary has not been promoted, the last good revisions run beside the spec's."""

    percent: int
    stable: Mapping[str, PoolTarget]  # the last good revisions, each with its pool's whole size
    record: CanaryStatus  # as stored, or a new one


@dataclass(frozen=True)
class RolloutTarget:
    spec_revisions: Mapping[str, str]  # by role
    last_good: Mapping[str, str]  # the last that were rolled out
    pools: Mapping[str, PoolTarget]  # what is to run: the first or, after a rollback, the second
    attempt: str  # a failure stands for as long as this stays the same
    can_roll_back: bool
    is_rolled_back: bool
    canary: CanaryTarget | None = None

    @property
    def changed(self) -> dict[str, str]:
        """The spec's revisions that are not the last good ones, by role."""
        return {role: each for role, each in self.spec_revisions.items() if self.last_good.get(role) != each}

    @property
    def is_paired(self) -> bool:
        """Whether both pools are to have replicas."""
        return len(self.pools) == 2 and all(each.replicas for each in self.pools.values())

    @property
    def kept_up(self) -> dict[PoolRevision, PoolTarget]:
        """The revisions whose replicas are repaired and scaled."""
        pools = (*self.pools.items(), *(self.canary.stable.items() if self.canary else ()))
        return {PoolRevision(role, target.revision): target for role, target in pools}

    @property
    def revisions(self) -> set[PoolRevision]:
        return {PoolRevision(role, target.revision) for role, target in self.pools.items()}


def pool_size(service: Service, status: Status, role: str) -> int:
    """The spec's count, or the autoscaler's as status records it. A removed pool keeps its last."""
    recorded = status.pool(role).desired
    pool = service.spec.prefill if role == "prefill" else service.spec.decode
    return pool.desired_replicas(recorded) if pool else recorded or 0


def rollout_target(service: Service, status: Status, frozen: Collection[PoolRevision]) -> RolloutTarget:
    spec_revisions: dict[str, str] = {role: revision(service, role) for role in service.roles}
    good, attempt, record = status.last_good, _attempt(service, spec_revisions), status.rollout
    is_kept = "decode" in good and all(PoolRevision(*pool) in frozen for pool in good.items())
    can_roll_back = service.spec.rollout.auto_rollback and is_kept and good != spec_revisions
    is_rolled_back = can_roll_back and bool(record and record.attempt == attempt and record.failure)
    pools = _pools(service, status, good if is_rolled_back else spec_revisions)
    target = RolloutTarget(spec_revisions, good, pools, attempt, can_roll_back, is_rolled_back)
    return replace(target, canary=_canary(service, status, target)) if is_kept else target


def canary_id(spec_revisions: Mapping[str, str]) -> str:
    return "-".join(spec_revisions[role] for role in names.ROLES if role in spec_revisions)


def _pools(service: Service, status: Status, revisions: Mapping[str, str]) -> dict[str, PoolTarget]:
    return {
        role: PoolTarget(revision_hash, pool_size(service, status, role), *service.rollout_budget(role))
        for role, revision_hash in revisions.items()
    }


def _canary(service: Service, status: Status, target: RolloutTarget) -> CanaryTarget | None:
    stated, own_id = service.spec.rollout.canary, canary_id(target.spec_revisions)
    if stated is None or target.is_rolled_back or service.annotations.get(names.PROMOTE_ANNOTATION) == own_id:
        return None
    # An edit of a prefill pool that has no replicas leaves nothing to try.
    if not any(role == "decode" or target.pools[role].replicas for role in target.changed):
        return None
    record = status.rollout.canary if status.rollout else None
    if record and record.id == own_id and record.phase == CanaryPhase.PROMOTED:
        return None
    if not (record and status.rollout and status.rollout.attempt == target.attempt):
        record = CanaryStatus(id=own_id)
    return CanaryTarget(stated.percent, _pools(service, status, target.last_good), record)


def _attempt(service: Service, spec_revisions: Mapping[str, str]) -> str:
    """The revisions, and the settings by which a user may cure a failure that restarts no pod."""
    health = service.spec.health
    limits = [seconds(each) for each in (health.startup_timeout, health.stall_timeout, health.restart_after)]
    budgets = [service.rollout_budget(role) for role in spec_revisions]
    canary = service.spec.rollout.canary
    trial = [canary.percent, seconds(canary.duration or 0)] if canary else []
    text = json.dumps([sorted(spec_revisions.items()), budgets, service.rollout_deadline, limits, *trial])
    return hashlib.sha256(text.encode()).hexdigest()[:8]
