"""What a service's children should be, and the writes that lead there from what they are."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tandem.api import names
from tandem.api.service import Service
from tandem.plan import drift, replicas
from tandem.plan.objects import (
    Object,
    identity,
    is_deleting,
    revision_of,
    role_of,
    status_of,
)
from tandem.plan.revision import revision
from tandem.plan.rollout import Count, PoolRevision, next_step
from tandem.render.image import TandemImage
from tandem.render.pool import controller_revision, freeze, pod_template, with_pod_template, workloads
from tandem.render.shared import shared


@dataclass(frozen=True)
class Write:
    wanted: Object
    live: Object | None  # None: it is to be created

    @property
    def is_repair(self) -> bool:
        return self.live is not None and not drift.outdated(self.wanted, self.live)


@dataclass(frozen=True)
class Plan:
    frozen: Mapping[str, Object]  # each pool's target revision, by role
    discard: Sequence[Object]  # deleted first: revisions to be frozen anew, whose data cannot be edited
    writes: Sequence[Write]
    prune: Sequence[Object]  # deleted last, and only if every write went through

    @property
    def is_empty(self) -> bool:
        return not (self.discard or self.writes or self.prune)

    def repairs_only(self) -> "Plan":
        """For when part of the plan cannot be done: what runs is kept up, and nothing is half changed."""
        writes = [write for write in self.writes if write.is_repair and not is_deleting(write.live or {})]
        return Plan(self.frozen, discard=(), writes=writes, prune=())


def plan_children(
    raw: Object, service: Service, image: TandemImage, children: Sequence[Object], pods: Sequence[Object]
) -> Plan:
    live = {identity(child): child for child in children}
    revisions = {_pool_revision(child): child for child in children if child["kind"] == "ControllerRevision"}
    with_pods = {_pool_revision(pod) for pod in pods}
    in_use = with_pods | _last_good(raw, service)
    frozen = {pool: child["data"] for pool, child in revisions.items() if pool in in_use}

    target = {}
    discard = []
    for role in service.roles:
        pool = PoolRevision(role, revision(service, role))
        target[pool] = service.pool(role).replicas
        # By name, because labels can be edited.
        name = names.workload(service.name, role, pool.revision)
        stored = live.get(("ControllerRevision", name))
        if stored and pool in in_use:
            frozen[pool] = stored["data"]
            continue
        frozen[pool] = _as_stored(freeze(service, role, image))
        if stored and drift.outdated(drift.stamped(controller_revision(frozen[pool]), raw), stored):
            discard.append(live.pop(identity(stored)))
        running = live.get(("Deployment", name)) or live.get(("StatefulSet", names.replica(name, 0)))
        if pool in with_pods and running:
            frozen[pool] = _refrozen(frozen[pool], running)

    ready = replicas.ready(pods)
    counts = {PoolRevision(*key): Count(n, ready[key]) for key, n in replicas.asked_for(children).items()}
    step = next_step(target, counts)

    # A pool's Service outlives the pool for as long as its pods drain.
    roles = tuple(role for role in names.ROLES if role in service.roles or role in map(role_of, pods))
    wanted = shared(service, image, roles)
    for pool, count in step.items():
        wanted += [controller_revision(frozen[pool]), *workloads(frozen[pool], count)]
    wanted = [drift.stamped(child, raw) for child in replicas.paced(wanted, children, pods)]

    kept = {identity(child) for child in wanted}
    kept |= {identity(child) for pool, child in revisions.items() if pool in in_use}
    return Plan(
        frozen={pool.role: frozen[pool] for pool in target},
        discard=discard,
        writes=[
            Write(child, found)
            for child in wanted
            if (found := live.get(identity(child))) is None or drift.needs_apply(child, found)
        ],
        prune=[child for key, child in live.items() if key not in kept and not is_deleting(child)],
    )


def makes_room(pods: Sequence[Object], deployments: Sequence[Object]) -> bool:
    """Whether an engine pod is giving up its node. One whose workload is gone is deleted a moment later."""
    running = {_pool_revision(deployment) for deployment in deployments}
    placed = (pod for pod in pods if role_of(pod) in names.ROLES and pod["spec"].get("nodeName"))
    return any(is_deleting(pod) or _pool_revision(pod) not in running for pod in placed)


def _pool_revision(obj: Object) -> PoolRevision:
    return PoolRevision(role_of(obj), revision_of(obj))


def _last_good(raw: Object, service: Service) -> set[PoolRevision]:
    pools = ((role, status_of(raw).get(role) or {}) for role in service.roles)
    return {PoolRevision(role, pool["currentRevision"]) for role, pool in pools if "currentRevision" in pool}


def _as_stored(data: Object) -> Object:
    """The API server gives 300.0 back as 300, and a hash must not tell the two apart."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return dict(json.loads(json.dumps(data), parse_float=number))


def _refrozen(fresh: Object, running: Object) -> Object:
    """Someone deleted the revision of running pods. Today's rendering would restart them, so take theirs."""
    template = running["spec"]["template"]
    planned = pod_template(fresh)["spec"]
    grace = template["spec"]["terminationGracePeriodSeconds"] - planned["terminationGracePeriodSeconds"]
    images = {entry["name"]: entry["image"] for entry in template["spec"].get("initContainers") or ()}
    return with_pod_template(fresh, template) | {
        "sidecarImage": images.get(names.SIDECAR, fresh["sidecarImage"]),
        "drainTimeout": fresh["drainTimeout"] + grace,
    }
