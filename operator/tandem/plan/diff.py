"""What `tandem diff` says: what an edit restarts and why, and what its rollout costs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Final, TypeVar

from pydantic import BaseModel

from tandem.api import names
from tandem.api.names import Role
from tandem.api.service import Service
from tandem.api.status import Status
from tandem.kube.objects import Object
from tandem.plan.rollout.count_pods import empty_counts
from tandem.plan.rollout.counts import PoolRevision, PoolTarget, RevisionCounts
from tandem.plan.rollout.dry_run import capacity_held, forecast
from tandem.plan.rollout.target import pool_size, rollout_target
from tandem.render.api_keys import secret_of_spec
from tandem.render.image import TandemImage
from tandem.render.pool import freeze
from tandem.render.revision import kv_key, revision
from tandem.render.shared import bare_router_pod

M = TypeVar("M", bound=BaseModel)
Path = tuple[str, ...]  # of attributes

_VERSION_FIELDS = [("engine", name) for name in ("type", "version", "image")]
_ANY_IMAGE: Final = TandemImage("tandem")


def compare(old: Service | None, new: Service | None, live: Object | None = None) -> Object:
    """None stands for a service that is created or deleted. `live` is the old one as the cluster has it."""
    subject = new or old
    assert subject
    status = Status.of(live or {})
    before, after = _rolled_out(old, status), _rolled_out(new, status)
    found: Object = {
        "name": subject.name,
        "namespace": subject.namespace,
        "change": "create" if old is None else "delete" if new is None else "update",
        "restarts": {},
        "replicas": {
            role: {"old": _count(before, role), "new": _count(after, role)}
            for role in names.ROLES
            if role in before or role in after
        },
        "gpus": {
            "old": _gpus(capacity_held(list(before.values()))),
            "new": _gpus(capacity_held(list(after.values()))),
        },
        "extraGpus": 0,
    }
    if not (old and new):
        return found

    kept = [role for role in new.roles if role in old.roles]
    restarts: dict[str, list[str]] = {
        role: causes for role in kept if (causes := restart_causes(old, new, role))
    }
    changed, is_new_key = changed_fields(old, new), kv_key(old) != kv_key(new)
    if record := status.rollout:
        found["rollout"] = "rolledBack" if record.failure else "underWay"
        if record.failure:
            restarts = _after_rollback(new, status, restarts)
            is_new_key &= bool(restarts)
            good = status.last_good
            before = {role: replace(rev, revision=good[role]) for role, rev in before.items() if role in good}
    found |= {
        "change": "update" if changed or restarts else "none",
        "restarts": restarts,
        "newKvKey": is_new_key,
        "routersRestart": _router(old) != _router(new),
        "otherChanges": [path for path in changed if not any(path in each for each in restarts.values())],
    }
    old_keys, new_keys = secret_of_spec(old), secret_of_spec(new)
    if old_keys != new_keys:
        found["apiKeys"] = "added" if old_keys is None else "removed" if new_keys is None else "changed"
    if restarts and new.spec.rollout.canary:
        found["canaryPercent"] = new.spec.rollout.canary.percent
    return found | (_costs(new, before, after) if restarts else {})


def _after_rollback(new: Service, status: Status, causes: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """What runs is not the cluster's spec. `status.rollout` stands for what is left of the failed edit."""
    good = status.last_good
    targets = rollout_target(new, status, [PoolRevision(*pool) for pool in good.items()]).pools
    rolled = (role for role in new.roles if role in good and targets[role].revision != good[role])
    return {role: causes.get(role) or ["status.rollout"] for role in rolled}


def _costs(new: Service, before: Mapping[str, RevisionCounts], after: Mapping[str, RevisionCounts]) -> Object:
    targets = {
        role: PoolTarget(rev.revision, rev.desired, *new.rollout_budget(role)) for role, rev in after.items()
    }
    revisions = {rev.id: replace(rev.resized(0), draining=0) for rev in after.values()}
    revisions |= {rev.id: rev for rev in before.values()}
    start, end = capacity_held(list(before.values())), capacity_held(list(after.values()))
    needed = {hardware: max(start.get(hardware, 0), end.get(hardware, 0)) for hardware in start | end}
    ample, full = (forecast(targets, list(revisions.values()), capacity) for capacity in (None, needed))
    return {
        "extraGpus": _gpus(
            {hardware: max(held - needed[hardware], 0) for hardware, held in ample.peak.items()}
        ),
        "withRoom": {"fewestReplicas": ample.fewest, "outage": ample.outage, "stalls": bool(ample.stall)},
        "withoutRoom": {"fewestReplicas": full.fewest, "outage": full.outage, "stalls": bool(full.stall)},
    }


def _rolled_out(service: Service | None, status: Status) -> dict[str, RevisionCounts]:
    """Each pool, rolled out and healthy. An autoscaled one is as large as it is now, if that is known."""
    revisions: dict[str, RevisionCounts] = {}
    for role in service.roles if service else ():
        assert service
        count = pool_size(service, status, role)
        rev = empty_counts(freeze(service, role, _ANY_IMAGE))
        revisions[role] = replace(rev, desired=count, scheduled=count, ready=count, proven=count)
    return revisions


def _count(revisions: Mapping[str, RevisionCounts], role: str) -> int | None:
    return revisions[role].desired if role in revisions else None


def _gpus(held: Mapping[str, int]) -> int:
    return sum(count for hardware, count in held.items() if hardware)


def _router(service: Service) -> tuple[Object, Object]:
    return bare_router_pod(replace(service, uid=""), _ANY_IMAGE), service.spec.router.pod_template


def changed_fields(old: Service, new: Service) -> list[str]:
    annotations = [_annotation(key) for key in restart_keys(*names.ROLES) if _differs(old, new, key)]
    return [shown for _, shown in _changes(old.spec, new.spec)] + annotations


def restart_causes(old: Service, new: Service, role: Role) -> list[str]:
    """Each changed field is tried alone against the real hash, so no list of fields can fall out of date."""
    if revision(old, role) == revision(new, role):
        return []

    def matters(path: Path, base: Service, other: Service) -> bool:
        spec = _with_field_from(base.spec, other.spec, path)
        version = (other if path in _VERSION_FIELDS else base).engine_version
        return revision(replace(base, spec=spec, engine_version=version), role) != revision(base, role)

    causes = [
        shown
        for path, shown in _changes(old.spec, new.spec)
        if matters(path, old, new) or matters(path, new, old)
    ]
    causes += [_annotation(key) for key in restart_keys(role) if _differs(old, new, key)]
    return causes or ["spec.engine.version"]  # one that neither states, but status has kept


def _changes(
    old: BaseModel, new: BaseModel, path: Path = (), shown: str = "spec"
) -> Iterator[tuple[Path, str]]:
    for name, field in type(old).model_fields.items():
        before, after, place = getattr(old, name), getattr(new, name), f"{shown}.{field.alias}"
        if isinstance(before, BaseModel) and isinstance(after, BaseModel):
            yield from _changes(before, after, (*path, name), place)
        elif before != after:
            yield (*path, name), place


def _with_field_from(base: M, other: M, path: Sequence[str]) -> M:
    name, *rest = path
    value = (
        _with_field_from(getattr(base, name), getattr(other, name), rest) if rest else getattr(other, name)
    )
    return base.model_copy(update={name: value})


def restart_keys(*roles: Role) -> list[str]:
    return [names.RESTART_ANNOTATION, *map(names.restart_annotation, roles)]


def _differs(old: Service, new: Service, key: str) -> bool:
    return old.annotations.get(key, "") != new.annotations.get(key, "")


def _annotation(key: str) -> str:
    return f"metadata.annotations[{key}]"
