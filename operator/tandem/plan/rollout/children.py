"""What a service's children should be, and the writes that lead there from what they are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final

from tandem.api import names
from tandem.api.names import Role
from tandem.kube import ownership
from tandem.kube.objects import Object, annotations, identity, is_deleting, label, name_of, role_of
from tandem.plan.observe import replicas
from tandem.plan.observe.adoption import from_another_namespace
from tandem.plan.observe.departures import leaving_leaders
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout import count_pods
from tandem.plan.rollout.api_keys import KeyTransition, key_transition
from tandem.plan.rollout.canary.split import canary_step, router_setting
from tandem.plan.rollout.count_pods import pool_revision
from tandem.plan.rollout.counts import PoolRevision, RevisionCounts
from tandem.plan.rollout.disruption import is_closed, max_unavailable
from tandem.plan.rollout.drains import LastReplica, last_replicas
from tandem.plan.rollout.groups import Groups, number
from tandem.plan.rollout.node_loss import lost_replicas
from tandem.plan.rollout.planner import Stall, Step, next_step
from tandem.plan.rollout.spares import Spare, desired_spares, kept_spares, without_spares
from tandem.plan.rollout.stored_revisions import stored_revisions
from tandem.plan.rollout.target import RolloutTarget, rollout_target
from tandem.render.budgets import budgets
from tandem.render.pool import FrozenPool, controller_revision, workloads
from tandem.render.shared import shared
from tandem.state import Canary

_AFTER_DISCARD: Final = 5.0  # no watch event tells of our own deletions


@dataclass(frozen=True)
class Write:
    wanted: Object
    live: Object | None  # None: it is to be created

    @property
    def is_repair(self) -> bool:
        return self.live is not None and not ownership.outdated(self.wanted, self.live)


@dataclass(frozen=True)
class Plan:
    rollout: RolloutTarget
    frozen: Mapping[str, FrozenPool]  # the revision that each pool is heading for, by role
    revisions: Sequence[RevisionCounts]  # as they are now
    stall: Stall | None
    discard: Sequence[Object]  # deleted first: revisions to be frozen anew, whose data cannot be edited
    writes: Sequence[Write]
    prune: Sequence[Object]  # deleted last, and only if every write went through
    changes_in: float | None = None  # seconds until time alone changes it
    keys: KeyTransition = field(default_factory=KeyTransition)
    spares: Sequence[Spare] = ()
    last_replicas: Sequence[LastReplica] = ()

    @property
    def is_empty(self) -> bool:
        return not (self.discard or self.writes or self.prune)

    @property
    def new(self) -> list[RevisionCounts]:
        return [rev for rev in self.revisions if rev.id in self.rollout.revisions]

    @property
    def old(self) -> list[RevisionCounts]:
        return [rev for rev in self.revisions if rev.desired and rev.id not in self.rollout.revisions]

    def repairs_only(self) -> "Plan":
        """For when part of the plan cannot be done: what runs is kept up, and nothing is half changed."""
        writes = [write for write in self.writes if write.is_repair and not is_deleting(write.live or {})]
        return replace(self, discard=(), writes=writes, prune=())


def plan_children(snapshot: Snapshot) -> Plan:
    service, children = snapshot.service, snapshot.children
    stored = stored_revisions(snapshot)
    frozen = stored.frozen
    rollout = rollout_target(service, snapshot.status, frozen)
    spares = list(lost_replicas(snapshot, rollout))
    last = list(last_replicas(without_spares(snapshot, spares), rollout))
    spares += [each.spare for each in last if each.spare]
    revisions = count_pods.count(
        without_spares(snapshot, spares),
        _known_revisions(rollout, frozen, children),
        rollout.revisions,
        replicas.desired(children) - desired_spares(spares),
    )
    keys = key_transition(snapshot, rollout, stored.key_secrets)
    step, pools = _next_pools(snapshot, rollout, revisions, frozen, keys, spares)

    running = {pool.role for pool in rollout.kept_up}
    # A pool's Service outlives the pool for as long as its pods drain.
    roles = tuple(r for r in names.ROLES if r in running or r in map(role_of, snapshot.pods))
    unavailable, changes_in = max_unavailable(snapshot, last)
    spare_routers = kept_spares(spares)[PoolRevision(names.ROUTER, "")]
    wanted = _shared(snapshot, roles, keys, spare_routers, router_setting(snapshot, rollout, revisions))
    wanted += [*budgets(service, roles, unavailable), *pools]
    wanted = [ownership.with_owner_and_hash(child, service) for child in wanted]

    live = {identity(child): child for child in children if child not in stored.outdated}
    kept = {identity(child) for child in (*wanted, *stored.in_use)}
    plan = Plan(
        rollout=rollout,
        frozen={role: frozen[PoolRevision(role, target.revision)] for role, target in rollout.pools.items()},
        revisions=revisions,
        stall=step.stall,
        discard=stored.outdated,
        writes=[
            Write(child, found)
            for child in wanted
            if (found := live.get(identity(child))) is None or ownership.needs_apply(child, found)
        ],
        prune=[child for key, child in live.items() if key not in kept and not is_deleting(child)],
        changes_in=changes_in,
        keys=keys,
        spares=spares,
        last_replicas=last,
    )
    if copies := from_another_namespace(snapshot.resource, children):
        return replace(plan, discard=copies, writes=(), prune=(), changes_in=_AFTER_DISCARD)
    return plan


def opened_budgets(snapshot: Snapshot, plan: Plan | None) -> list[Write]:
    """For when the plan is not applied. No successor would be started, so no drain may wait for one."""
    planned = {identity(write.wanted): write for write in (plan.writes if plan else ())}
    writes = []
    for live in filter(is_closed, snapshot.children):
        write = planned.get(identity(live))
        if write is None or is_closed(write.wanted):
            kept = ("name", "namespace", "labels", "ownerReferences")
            metadata = {key: value for key, value in live["metadata"].items() if key in kept}
            # A hash that matches nothing, so that the next plan's write is no repair.
            metadata["annotations"] = annotations(live) | {ownership.HASH_ANNOTATION: ""}
            write = Write(_copy(live, metadata, maxUnavailable=1), live)
        writes.append(write)
    return writes


def frees_capacity(snapshot: Snapshot) -> bool:
    """Whether an engine pod is giving up its node. One whose workload is gone is deleted a moment later."""
    running = {
        (pool_revision(workload), name_of(workload) if workload["kind"] == "StatefulSet" else "")
        for workload in snapshot.workloads
    }
    return any(
        role_of(pod) in names.ROLES
        and (is_deleting(pod) or (pool_revision(pod), replicas.group_of(pod)) not in running)
        and count_pods.holds_capacity(pod, snapshot)
        for pod in snapshot.pods
    )


def _shared(
    snapshot: Snapshot, roles: Sequence[Role], keys: KeyTransition, spare_routers: int, canary: Canary | None
) -> list[Object]:
    service, leaving = snapshot.service_for_pods, leaving_leaders(snapshot)
    children = shared(service, snapshot.image, roles, keys.files, keys.other_secrets, leaving, canary)
    for child in children:
        if child["kind"] == "Deployment":
            child["spec"]["replicas"] += spare_routers
    return children


def _known_revisions(
    rollout: RolloutTarget, frozen: Mapping[PoolRevision, FrozenPool], children: Sequence[Object]
) -> list[RevisionCounts]:
    """Every revision that there is. The last good ones come last, and so are the last to be given up."""
    known = {pool: count_pods.empty_counts(each) for pool, each in frozen.items()}
    like = known[PoolRevision("decode", rollout.spec_revisions["decode"])]
    for child in children:
        pool = pool_revision(child)
        if child["kind"] in replicas.WORKLOADS and pool.role in names.ROLES and pool not in known:
            # It has no pods, or someone has deleted its ControllerRevision.
            key = label(child, names.KV_KEY_LABEL)
            known[pool] = replace(like, role=pool.role, revision=pool.revision, kv_key=key)
    return sorted(known.values(), key=lambda rev: (rollout.last_good.get(rev.role) == rev.revision, rev.id))


def _next_pools(
    snapshot: Snapshot,
    rollout: RolloutTarget,
    revisions: Sequence[RevisionCounts],
    frozen: Mapping[PoolRevision, FrozenPool],
    keys: KeyTransition,
    spares: Sequence[Spare],
) -> tuple[Step, list[Object]]:
    """The planner's next step, and the pools' children once it is taken."""
    groups, extra = Groups(snapshot, spares), kept_spares(spares)

    # A last good revision that starts again from zero accepts no later key, so it waits for the routers.
    stopped = {
        rev.id for rev in revisions if not rev.desired and rollout.last_good.get(rev.role) == rev.revision
    }
    waiting = dict.fromkeys(stopped & rollout.revisions, 0) if keys.routers_are_behind else {}

    def counts(step: Step) -> dict[PoolRevision, int]:
        return {pool: count + extra[pool] for pool, count in {**step.counts, **waiting}.items()}

    step = _step(snapshot, rollout, revisions, keys)
    wanted = counts(step)
    allowed = groups.paced(wanted, frozen)
    if allowed != wanted and any(rev.unschedulable for rev in revisions):
        # A group that waits its turn behind an unschedulable one counts as unschedulable too.
        queued = []
        for rev in revisions:
            growth = max(step.counts.get(rev.id, 0) - rev.desired, 0)
            held = min(wanted.get(rev.id, 0) - allowed.get(rev.id, 0), growth)
            queued.append(replace(rev, desired=rev.desired + held, unschedulable=rev.unschedulable + held))
        step = _step(snapshot, rollout, queued, keys)
        allowed = groups.paced(counts(step), frozen)
    return step, [each for pool, n in allowed.items() for each in _pool(pool, n, frozen, snapshot, groups)]


def _step(
    snapshot: Snapshot, rollout: RolloutTarget, revisions: Sequence[RevisionCounts], keys: KeyTransition
) -> Step:
    targeted, reports = rollout.revisions, snapshot.reports
    # Old pods stay while no router has reported which pods serve, as after the operator's start. They also
    # stay while the new Secret has no usable key, since the old keys end with them.
    is_held = reports.pending or (reports.lacks_keys and keys.other_secrets)
    if is_held and any(rev.desired and rev.id not in targeted for rev in revisions):
        return Step({rev.id: rev.desired for rev in revisions if rev.desired or rev.id in targeted})
    if rollout.canary:
        return canary_step(snapshot, rollout, rollout.canary, revisions)
    return next_step(rollout.pools, revisions, settled=not snapshot.capacity_freeing)


def _pool(
    pool: PoolRevision,
    count: int,
    frozen: Mapping[PoolRevision, FrozenPool],
    snapshot: Snapshot,
    groups: Groups,
) -> list[Object]:
    numbers = groups.preferred(pool)
    if pool in frozen:
        made = workloads(frozen[pool], count, numbers, groups.taken(pool))
        return [controller_revision(frozen[pool]), *made]
    # An old revision only shrinks, and for that its running children will do.
    wanted = []
    for child in (each for each in snapshot.children if pool_revision(each) == pool and "spec" in each):
        metadata = {key: child["metadata"][key] for key in ("name", "labels")}
        if child["kind"] == "Deployment":
            wanted.append(_copy(child, metadata, replicas=count))
        elif number(name_of(child)) in numbers[:count]:
            wanted.append(_copy(child, metadata))
    return wanted


def _copy(child: Object, metadata: Object, **changes: int) -> Object:
    kind = {key: child[key] for key in ("apiVersion", "kind")}
    return kind | {"metadata": metadata, "spec": child["spec"] | changes}
