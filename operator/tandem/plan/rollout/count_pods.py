"""Pods and routers' reports, counted by revision for the planner."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Final

from tandem.api import names
from tandem.kube.objects import (
    Object,
    condition,
    instant,
    is_deleting,
    is_ready,
    name_of,
    node_of,
    revision_of,
    role_of,
    status_of,
)
from tandem.plan.observe import replicas
from tandem.plan.observe.diagnosis import is_crash_looping, is_over_quota
from tandem.plan.observe.kv_transfer import proven_engines
from tandem.plan.observe.nodes import is_lost
from tandem.plan.observe.placement import is_refused, needs_capacity, obstacle
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.counts import PoolRevision, RevisionCounts
from tandem.render.pool import FrozenPool

# With no router to ask, a pod is taken to be in use once cluster DNS must have listed it.
DNS_LAG: Final = 45.0
# An engine that has served is given this long to come back before a rollout counts it as lost.
RECOVERY_TIME: Final = 60.0


def pool_revision(obj: Object) -> PoolRevision:
    return PoolRevision(role_of(obj), revision_of(obj))


def empty_counts(frozen: FrozenPool) -> RevisionCounts:
    return RevisionCounts(
        frozen.role,
        frozen.revision,
        kv_key=frozen.kv_key if frozen.is_paired else "",
        needs_prefill=frozen.needs_prefill,
        hardware=frozen.hardware,
        size=frozen.size,
    )


def count(
    snapshot: Snapshot,
    known: Sequence[RevisionCounts],
    targeted: Collection[PoolRevision],
    desired: Counter[tuple[str, str]],
) -> list[RevisionCounts]:
    """Fills in the counts of the `known` revisions."""
    reports = snapshot.reports
    over_quota = {pool_revision(workload) for workload in snapshot.workloads if is_over_quota(workload)}
    groups = by_replica(snapshot.pods)
    in_use = {
        pool: [own for own in group if is_in_use(own, snapshot, surely=pool in targeted)]
        for pool, group in groups.items()
    }
    paired = {rev.id for rev in known if rev.kv_key}
    ends = {
        role: [_leader(own) for pool in paired if pool.role == role for own in in_use.get(pool, ())]
        for role in names.ROLES
    }
    proven = proven_engines(ends["prefill"], ends["decode"], reports) if reports.routers else None

    revisions = []
    for rev in known:
        scheduled = [
            own for own in groups.get(rev.id, ()) if any(holds_capacity(pod, snapshot) for pod in own)
        ]
        live = [own for own in groups.get(rev.id, ()) if not any(map(is_deleting, own))]
        ready = in_use.get(rev.id, [])
        refused = desired[rev.id] - len(live) if rev.id in over_quota else 0
        draining = [own for own in scheduled if any(map(is_deleting, own))]
        pending = [own for own in live if needs_capacity(own, snapshot)]
        seen = replace(
            rev,
            hardware=rev.hardware if _may_use_other_pools_nodes(pending, snapshot) else f"only {rev.role}",
            desired=max(desired[rev.id], len(live)),
            scheduled=sum(all(map(node_of, own)) for own in live),
            unschedulable=len(pending) + max(refused, 0),
            ready=len(ready),
            proven=len(ready) if proven is None else sum(_leader(own) in proven for own in ready),
            recently_ready=sum(_was_recently_ready(own, snapshot) for own in live if own not in ready),
            draining=len(draining),
            never_ready=sum(not any(map(_has_served, own)) for own in draining),
        )
        # Pods outlive a change to their workload by a moment.
        revisions.append(seen.resized(desired[rev.id]))
    return revisions


def by_replica(
    pods: Sequence[Object], roles: Collection[str] = names.ROLES
) -> dict[PoolRevision, list[list[Object]]]:
    """The pods of each replica, by revision."""
    found: dict[PoolRevision, dict[str, list[Object]]] = defaultdict(lambda: defaultdict(list))
    for pod in pods:
        if role_of(pod) in roles:
            found[pool_revision(pod)][replicas.replica_of(pod)].append(pod)
    return {pool: list(groups.values()) for pool, groups in found.items()}


def _leader(replica: Sequence[Object]) -> str:
    return name_of(replicas.leaders(replica)[0])


def is_in_use(replica: Sequence[Object], snapshot: Snapshot, *, surely: bool) -> bool:
    """A new replica counts once it surely serves, and an old one for as long as it may."""
    if not replicas.ready(replica):
        return False
    if snapshot.reports.routers:
        reports, pod = snapshot.reports, _leader(replica)
        return (
            reports.all_use(pod) and not reports.is_loading_adapters(pod) if surely else reports.any_uses(pod)
        )
    since = condition(replicas.leaders(replica)[0], "Ready").get("lastTransitionTime")
    return not surely or snapshot.now - instant(since) >= DNS_LAG


def _may_use_other_pools_nodes(pending: Sequence[Sequence[Object]], snapshot: Snapshot) -> bool:
    if not pending:
        return True
    pod = next(filter(is_refused, pending[0]))
    return not any(obstacle(pod, role, snapshot) for role in names.ROLES if role != role_of(pod))


def _was_recently_ready(replica: Sequence[Object], snapshot: Snapshot) -> bool:
    now = snapshot.now
    if any(is_lost(pod, snapshot.nodes, now) for pod in replica):
        return False
    for pod in replicas.leaders(replica):
        if is_ready(pod):
            return True
        since = instant(condition(pod, "Ready").get("lastTransitionTime"))
        return _has_served(pod) and now - since < RECOVERY_TIME and not is_crash_looping(pod)
    return False


def _has_served(pod: Object) -> bool:
    """A pod that was never ready has been unready since its start."""
    ready = condition(pod, "Ready")
    since = instant(ready.get("lastTransitionTime"))
    return ready.get("status") == "True" or since - instant(status_of(pod).get("startTime")) > 2


def holds_capacity(pod: Object, snapshot: Snapshot) -> bool:
    """What a lost pod holds, no other pod could use."""
    return bool(node_of(pod)) and not is_lost(pod, snapshot.nodes, snapshot.now)
