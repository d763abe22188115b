"""Replacing replicas whose node is lost, minutes before Kubernetes would evict them.

The lost pod is never deleted by force, since it may still run. A replica on several nodes is replaced under
another number: a StatefulSet would wait for ever to use the lost pod's name again.
"""

from collections.abc import Iterator, Sequence

from tandem.kube.objects import Object, is_deleting, name_of
from tandem.plan.observe import replicas
from tandem.plan.observe.diagnosis import is_over_quota
from tandem.plan.observe.nodes import is_lost
from tandem.plan.observe.placement import is_refused
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.count_pods import by_replica, is_in_use, pool_revision
from tandem.plan.rollout.counts import PoolRevision
from tandem.plan.rollout.spares import Spare
from tandem.plan.rollout.target import RolloutTarget


def lost_replicas(snapshot: Snapshot, rollout: RolloutTarget) -> Iterator[Spare]:
    """Of the revisions that are to run. The planner removes an old replica that does not serve."""
    lost = {name_of(pod) for pod in snapshot.pods if is_lost(pod, snapshot.nodes, snapshot.now)}
    if not lost:
        return
    made = {name_of(child) for child in snapshot.children if child["kind"] == "StatefulSet"}
    for pool, found in by_replica(snapshot.pods).items():
        if pool not in rollout.kept_up:
            continue
        others = [own for own in found if lost.isdisjoint(map(name_of, own))]
        for own in (own for own in found if not lost.isdisjoint(map(name_of, own))):
            is_whole = not any(map(is_deleting, own))
            if group := replicas.group_of(own[0]):
                size = rollout.kept_up[pool].replicas
                is_kept = group in made and is_whole and _is_worth_keeping(own, others, pool, size, snapshot)
                yield Spare(pool, own, group in made, is_kept)
            else:
                yield Spare(pool, own, is_whole, is_whole)


def _is_worth_keeping(
    group: Sequence[Object],
    others: Sequence[Sequence[Object]],
    pool: PoolRevision,
    size: int,
    snapshot: Snapshot,
) -> bool:
    """Its node may come back. But its other pods hold GPUs, which its replacement may need."""
    if sum(is_in_use(own, snapshot, surely=True) for own in others) >= size:
        return False
    if snapshot.reports.routers and any(
        snapshot.reports.any_uses(name_of(leader)) for leader in replicas.leaders(group)
    ):
        return True  # only the kubelet is silent
    is_over = any(is_over_quota(each) for each in snapshot.workloads if pool_revision(each) == pool)
    return not (is_over or any(is_refused(pod) for own in others for pod in own))
