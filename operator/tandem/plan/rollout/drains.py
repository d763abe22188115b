"""A pool's last replica gets its successor before a node drain may take it.

A drain evicts within milliseconds of its cordon, so the replica's disruption budget is closed beforehand. The
cordon starts the successor. The budget opens once that serves, or once it is clear that it will not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Final

from tandem.api import names
from tandem.api.status import ConditionType
from tandem.kube.objects import Object, instant, is_deleting, is_ready, name_of, node_of, role_of
from tandem.plan.observe import reasons, replicas
from tandem.plan.observe.diagnosis import diagnose_pod, diagnose_workload
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.kv_transfer import proven_engines
from tandem.plan.observe.nodes import is_leaving
from tandem.plan.observe.placement import is_refused, is_waiting
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.count_pods import by_replica, is_in_use, pool_revision
from tandem.plan.rollout.counts import PoolRevision
from tandem.plan.rollout.spares import Spare
from tandem.plan.rollout.target import RolloutTarget

# The scheduler may refuse a pod at first, as when a node has only just been uncordoned.
SETTLES_WITHIN: Final = 15.0

Replica = Sequence[Object]


class Stage(Enum):
    PROTECTED = auto()  # its node stays
    WAITING = auto()  # for its successor
    SUCCEEDED = auto()
    NO_SUCCESSOR = auto()


@dataclass(frozen=True)
class LastReplica:
    role: str
    stage: Stage
    spare: Spare | None = None
    note: Finding | None = None

    @property
    def may_be_evicted(self) -> bool:
        return self.stage in (Stage.SUCCEEDED, Stage.NO_SUCCESSOR)


def last_replicas(snapshot: Snapshot, rollout: RolloutTarget) -> Iterator[LastReplica]:
    """Of each pool of one, and of a lone router. The snapshot must hold no lost replica."""
    service = snapshot.service
    # A budget stays closed only under an operator that would see the cordon, and could act on it.
    is_blocked = snapshot.status.condition(ConditionType.STALLED).reason in (
        reasons.FORBIDDEN,
        reasons.INVALID_SPEC,
    )
    if snapshot.nodes is None or service.spec.paused or is_blocked:
        return
    pools = [
        PoolRevision(role, target.revision)
        for role, target in rollout.pools.items()
        if target.replicas == 1 and target.max_surge and not target.max_unavailable
    ]
    pools += [PoolRevision(names.ROUTER, "")] if service.spec.router.replicas == 1 else []
    yield from filter(None, (_last_replica(pool, snapshot) for pool in pools))


def _last_replica(pool: PoolRevision, snapshot: Snapshot) -> LastReplica | None:
    live = _live_replicas(pool.role, snapshot)
    leaving = [own for own in live if any(is_leaving(pod, snapshot.nodes) for pod in own)]
    if not leaving:
        return LastReplica(pool.role, Stage.PROTECTED) if any(map(replicas.ready, live)) else None

    last = max(leaving, key=lambda own: replicas.ready(own).total())
    others = sorted((own for own in live if own is not last), key=lambda own: own in leaving)
    successor = next((own for own in others if _can_take_over(own, last, snapshot)), None)
    asked = replicas.desired(snapshot.children, [pool.role])
    # In a rollout the new revision's replica is the successor.
    is_rolling = any(count for other, count in asked.items() if other != pool)
    is_rolling |= any(pool_revision(own[0]) != pool for own in live)
    if successor:
        # A ReplicaSet would remove the newer pod, so only a group can go without waiting for its eviction.
        is_group = bool(replicas.group_of(last[0]))
        spare = Spare(pool, last, asked[pool] > 1, is_kept=not is_group or successor in leaving)
        stage, cause = Stage.SUCCEEDED, ""
    else:
        spare = Spare(pool, others[0] if others else (), asked[pool] > 1)
        cause = _why_no_successor(pool.role, others, snapshot)
        cause = cause or ("the rollout starts none" if is_rolling and asked.total() < 2 else "")
        stage = Stage.NO_SUCCESSOR if cause else Stage.WAITING
    pod = next(pod for pod in last if is_leaving(pod, snapshot.nodes))
    return LastReplica(pool.role, stage, None if is_rolling else spare, _note(pod, stage, cause))


def _live_replicas(role: str, snapshot: Snapshot) -> list[Replica]:
    found = by_replica(snapshot.pods, [role]).values()
    made = {name_of(child) for child in snapshot.children if child["kind"] == "StatefulSet"} | {""}
    return [
        own
        for each in found
        for own in each
        if not any(map(is_deleting, own)) and replicas.group_of(own[0]) in made
    ]


def _can_take_over(replica: Replica, last: Replica, snapshot: Snapshot) -> bool:
    if role_of(replica[0]) == names.ROUTER:
        return is_ready(replica[0])
    if snapshot.reports.pending or not is_in_use(replica, snapshot, surely=True):
        return False
    prefills, decodes = (
        [name_of(pod) for pod in snapshot.pods if role_of(pod) == role and is_ready(pod)]
        for role in names.ROLES
    )
    proven = proven_engines(prefills, decodes, snapshot.reports)
    return proven.isdisjoint(map(name_of, last)) or not proven.isdisjoint(map(name_of, replica))


def _why_no_successor(role: str, successors: Sequence[Replica], snapshot: Snapshot) -> str:
    """Why no successor is to be expected. Empty while one is."""
    own = (each for each in snapshot.workloads if role_of(each) == role)
    if refusal := next(filter(None, map(diagnose_workload, own)), None):
        return refusal.headline
    pods = [pod for replica in successors for pod in replica]
    # A group is not made while another has no nodes.
    for pod in pods or [pod for pod in snapshot.pods if replicas.group_of(pod) and is_refused(pod)]:
        age = snapshot.now - instant(pod["metadata"].get("creationTimestamp"))
        if age < SETTLES_WITHIN or is_waiting(pod, snapshot):
            continue
        if age >= snapshot.service.rollout_deadline:
            return f"{name_of(pod)}: not in use after spec.rollout.deadline"
        if is_refused(pod) and snapshot.capacity_freeing:
            continue
        finding = diagnose_pod(pod, snapshot)
        if finding and (
            is_refused(pod) or finding.level == Level.STUCK or finding.reason == reasons.VOLUME_IN_USE
        ):
            return finding.headline
    return ""


def _note(pod: Object, stage: Stage, cause: str) -> Finding:
    subject = f"{name_of(pod)}: its node {node_of(pod)} is cordoned or about to go"
    if stage == Stage.NO_SUCCESSOR:
        headline = f"{subject}, and it may be evicted with no successor"
        return Finding(Level.TROUBLE, reasons.NO_SUCCESSOR, headline, cause)
    state = "its eviction waits for a successor" if stage == Stage.WAITING else "its successor serves"
    return Finding(Level.PROGRESS, reasons.NODE_DRAINING, f"{subject}, and {state}")
