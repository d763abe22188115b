"""A canary's phase, and what status says of it.

| Phase | From | When |
| --- | --- | --- |
| Starting | | A rollout begins, or `percent` or `duration` is edited |
| Holding | Starting | Its replicas that found a node are healthy, in each changed pool |
| Failed | Starting, Holding | With a duration: it has more errors, or is slower once that has passed |
| Promoted | Holding | The duration has passed with enough traffic, and it has not failed |
| | Any | The annotation names it |
"""

from dataclasses import dataclass

from tandem.api import names
from tandem.api.status import CanaryPhase, CanaryStatus
from tandem.kube.objects import instant
from tandem.plan.observe import reasons
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.canary import comparison
from tandem.plan.rollout.canary.split import canary_counts, healthy_replicas, percent_now, share_of
from tandem.plan.rollout.children import Plan
from tandem.plan.rollout.planner import Stall
from tandem.plan.rollout.target import CanaryTarget, canary_id
from tandem.state import CanaryTraffic
from tandem.units import seconds


@dataclass(frozen=True)
class CanaryProgress:
    record: CanaryStatus | None = None
    finding: Finding | None = None  # why the rollout waits
    failure: Finding | None = None
    is_holding: bool = False  # and healthy, so the deadline's clock stands still


def canary_progress(snapshot: Snapshot, plan: Plan, *, is_blocked: bool) -> CanaryProgress:
    if (canary := plan.rollout.canary) is None:
        return CanaryProgress(_promoted(snapshot, plan))
    is_up = _is_up(plan, canary)
    record = _observed(snapshot, plan, canary, is_up=is_up)
    traffic = snapshot.canary_traffic
    if traffic and traffic.attempt == plan.rollout.attempt and record.phase != CanaryPhase.FAILED:
        sides = comparison.side_status(traffic.stable), comparison.side_status(traffic.canary)
        record = record.model_copy(update=dict(zip(("stable", "canary"), sides, strict=True)))
        record = record if is_blocked else _judged(snapshot, record, traffic, is_up=is_up)
    if record.phase == CanaryPhase.FAILED:
        headline = "the canary serves worse than the old revision"
        return CanaryProgress(
            record, failure=Finding(Level.STUCK, reasons.CANARY_FAILED, headline, record.message or "")
        )
    return CanaryProgress(record, _waiting(snapshot, record), is_holding=is_up)


def as_failed(record: CanaryStatus | None) -> CanaryStatus | None:
    """For a rollout that is rolled back, whatever the cause."""
    if record is None or record.phase == CanaryPhase.PROMOTED:
        return record
    return record.model_copy(update={"phase": CanaryPhase.FAILED, "percent": 0})


def no_canary_capacity(snapshot: Snapshot, stall: Stall) -> Finding:
    headline = f"{stall.role}: there is no capacity for a canary replica, and no old one can be spared"
    fix = f"add capacity, or go on without a canary: {_promote_command(snapshot)}"
    return Finding(Level.STUCK, reasons.NO_CAPACITY, headline, fix=fix)


def _promoted(snapshot: Snapshot, plan: Plan) -> CanaryStatus | None:
    """On record for the rest of the rollout, so that it goes on if the annotation is removed."""
    own_id, rollout = canary_id(plan.rollout.spec_revisions), snapshot.status.rollout
    record = rollout.canary if rollout and rollout.canary and rollout.canary.id == own_id else None
    if record and record.phase == CanaryPhase.PROMOTED:
        return record
    service = snapshot.service
    if not service.spec.rollout.canary or service.annotations.get(names.PROMOTE_ANNOTATION) != own_id:
        return None
    promotion = {"phase": CanaryPhase.PROMOTED, "message": f"by the annotation {names.PROMOTE_ANNOTATION}"}
    return (record or CanaryStatus(id=own_id)).model_copy(update=promotion)


def _is_up(plan: Plan, canary: CanaryTarget) -> bool:
    rollout = plan.rollout
    for role, rev in canary_counts(rollout, plan.revisions).items():
        wanted = share_of(rollout.pools[role].replicas, canary.percent)
        if healthy_replicas(rollout, rev) < (max(rev.scheduled, 1) if rev.unschedulable else wanted):
            return False
    return rollout.pools["decode"].replicas > 0


def _observed(snapshot: Snapshot, plan: Plan, canary: CanaryTarget, *, is_up: bool) -> CanaryStatus:
    record, rollout = canary.record, plan.rollout
    changes: dict[str, object] = {
        "percent": percent_now(rollout, canary, canary_counts(rollout, plan.revisions))
    }
    is_short = any(rev.unschedulable for rev in plan.revisions if rev.id in rollout.kept_up)
    if is_short and not snapshot.capacity_freeing:
        changes["cluster_full"] = True
    if is_up and record.phase == CanaryPhase.STARTING:
        changes |= {"phase": CanaryPhase.HOLDING, "since": snapshot.timestamp}
    return record.model_copy(update=changes)


def _judged(snapshot: Snapshot, record: CanaryStatus, traffic: CanaryTraffic, *, is_up: bool) -> CanaryStatus:
    if not _duration(snapshot):
        return record
    is_due = _is_due(snapshot, record) and comparison.is_enough(traffic)
    if worse := comparison.more_errors(traffic) or (is_due and comparison.slower(traffic)):
        return record.model_copy(update={"phase": CanaryPhase.FAILED, "percent": 0, "message": worse})
    if is_due and is_up:
        message = f"it served {traffic.canary.requests} requests, and no worse than the old revision"
        return record.model_copy(update={"phase": CanaryPhase.PROMOTED, "message": message})
    return record


def _waiting(snapshot: Snapshot, record: CanaryStatus) -> Finding:
    if record.phase != CanaryPhase.HOLDING:
        state = "is promoted" if record.phase == CanaryPhase.PROMOTED else "is starting"
        return Finding(Level.PROGRESS, reasons.CANARY, f"the canary {state}")
    headline, promote = f"the canary has {record.percent}% of new conversations", _promote_command(snapshot)
    if not _duration(snapshot):
        return Finding(Level.PROGRESS, reasons.AWAITING_PROMOTION, headline, fix=f"to go on, run {promote}")
    fewest = min(side.requests if side else 0 for side in (record.stable, record.canary))
    if not _is_due(snapshot, record) or fewest >= comparison.MIN_REQUESTS:
        return Finding(Level.PROGRESS, reasons.CANARY, f"{headline}, for {_duration(snapshot):g}s")
    headline += f", and cannot be judged until each side has had {comparison.MIN_REQUESTS} requests"
    return Finding(Level.TROUBLE, reasons.TOO_LITTLE_TRAFFIC, headline, fix=f"send more, or run {promote}")


def _duration(snapshot: Snapshot) -> float:
    stated = snapshot.service.spec.rollout.canary
    return seconds(stated.duration or 0) if stated else 0.0


def _is_due(snapshot: Snapshot, record: CanaryStatus) -> bool:
    return record.since is not None and snapshot.now >= instant(record.since) + _duration(snapshot)


def _promote_command(snapshot: Snapshot) -> str:
    return f"tandem promote {snapshot.service.name} -n {snapshot.service.namespace}"
