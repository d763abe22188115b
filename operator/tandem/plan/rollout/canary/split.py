"""How the replicas and the traffic are split while a canary runs.

In a changed pool of R replicas, with p as the canary's share:

    canary = ceil(R * p), started maxSurge at a time
    stable = R less the canary's healthy replicas, but at least ceil(R * (1 - p))

So the pool has at most one replica more than R. With a maxSurge of 0, or once a pod is unschedulable, each
canary replica takes the place of a stable one instead, but never of the last.

The ordinary planner keeps the stable side at its size, and retires any third revision.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tandem.api.status import CanaryPhase
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.counts import PoolRevision, PoolTarget, RevisionCounts
from tandem.plan.rollout.planner import Stall, Step, next_step
from tandem.plan.rollout.target import CanaryTarget, RolloutTarget
from tandem.state import Canary


def canary_step(
    snapshot: Snapshot, rollout: RolloutTarget, canary: CanaryTarget, revisions: Sequence[RevisionCounts]
) -> Step:
    new, settled = canary_counts(rollout, revisions), not snapshot.capacity_freeing
    # A router that has not read its settings yet would give a new pod a full share.
    may_start = all(
        each.canary and each.canary.attempt == rollout.attempt for each in snapshot.reports.routers
    )
    counts, stable = {}, dict(canary.stable)
    for role, rev in new.items():
        target, healthy = rollout.pools[role], healthy_replicas(rollout, rev)
        kept = PoolRevision(role, stable[role].revision) if role in stable else None
        serving = sum(each.ready for each in revisions if each.id == kept)
        count, size = _sizes(canary, target, rev.desired, healthy, serving)
        counts[rev.id] = count if may_start or rev.desired else 0
        if role in stable:
            stable[role] = replace(stable[role], replicas=size if counts[rev.id] else target.replicas)
    others = [rev for rev in revisions if rev.id not in counts]
    step = next_step(stable, others, settled=settled)
    is_still = all(step.counts.get(rev.id, 0) == rev.desired and not rev.draining for rev in others)
    stuck = [role for role, rev in new.items() if rev.unschedulable and not rev.scheduled]
    has_stalled = stuck and settled and is_still and canary.record.cluster_full
    return Step({**step.counts, **counts}, Stall(stuck[0], 1, outage=True) if has_stalled else step.stall)


def canary_counts(rollout: RolloutTarget, revisions: Sequence[RevisionCounts]) -> dict[str, RevisionCounts]:
    return {rev.role: rev for rev in revisions if rollout.changed.get(rev.role) == rev.revision}


def healthy_replicas(rollout: RolloutTarget, rev: RevisionCounts) -> int:
    """One that has just served counts too, so that a brief failure does not resize either side."""
    return (rev.proven if rollout.is_paired else rev.ready) + rev.recently_ready


def share_of(replicas: int, percent: int) -> int:
    return -(-replicas * percent // 100)


def router_setting(
    snapshot: Snapshot, rollout: RolloutTarget, revisions: Sequence[RevisionCounts]
) -> Canary | None:
    new, record = canary_counts(rollout, revisions), snapshot.status.rollout
    if rollout.canary:
        tried = {
            role: rev.revision
            for role, rev in new.items()
            if role == "decode" or rollout.pools[role].replicas
        }
        return Canary(rollout.attempt, percent_now(rollout, rollout.canary, new), tried)
    has_failed = (
        rollout.is_rolled_back and record and record.canary and record.canary.phase == CanaryPhase.FAILED
    )
    # Its pods stay until the stable side has grown again, but take no more traffic.
    if has_failed and any(rev.desired or rev.draining for rev in new.values()):
        return Canary(rollout.attempt, 0, rollout.changed)
    return None


def percent_now(rollout: RolloutTarget, canary: CanaryTarget, new: Mapping[str, RevisionCounts]) -> int:
    """Less while it lacks replicas, so that the first of five does not get the load of all."""
    if canary.record.phase == CanaryPhase.FAILED:
        return 0
    percents = [canary.percent]
    for role, rev in new.items():
        if wanted := share_of(rollout.pools[role].replicas, canary.percent):
            percents.append(-(-canary.percent * max(healthy_replicas(rollout, rev), 1) // wanted))
    return min(percents)


def _sizes(
    canary: CanaryTarget, target: PoolTarget, started: int, healthy: int, serving: int
) -> tuple[int, int]:
    """The canary's replicas and the stable side's. `serving` is how many of the latter do."""
    size, wanted = target.replicas, share_of(target.replicas, canary.percent)
    replaces = not target.max_surge or (canary.record.cluster_full and target.max_unavailable != 0)
    count = min(wanted, max(started, healthy + (1 if replaces else target.max_surge)))
    stable = (
        size - count if replaces else max(size - min(healthy, count), share_of(size, 100 - canary.percent))
    )
    # After a lower percent, a replica stays until the stable side has one for it.
    count = max(count, min(started, healthy, size - serving))
    return count, min(max(stable, 1), size)
