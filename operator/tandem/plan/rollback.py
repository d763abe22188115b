"""What `tandem rollback` writes, to put an earlier spec back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import msgspec

from tandem.api import names
from tandem.kube.objects import Object, annotations, label
from tandem.plan.history import RESTART_KEYS, Entry, Outcome, restart_annotations
from tandem.plan.rollout.target import canary_id
from tandem.validate.check import check

# What each tool leaves on an object that it manages, and when it would apply its own copy again.
_MANAGERS: Final = (
    ("Argo CD", ("argocd.argoproj.io/tracking-id", "argocd.argoproj.io/instance"), "at its next sync"),
    ("Flux", ("kustomize.toolkit.fluxcd.io/name", "helm.toolkit.fluxcd.io/name"), "when it next reconciles"),
    ("Helm", ("meta.helm.sh/release-name",), "at the next helm upgrade"),
)


class CannotRollBack(Exception):
    pass


@dataclass(frozen=True)
class Rollback:
    entry: Entry
    resource: Object  # as it is to be


def plan_rollback(resource: Object, entries: Sequence[Entry], number: int | None) -> Rollback:
    """With no number: the latest completed spec that differs from today's."""
    if number is None:
        good = (each for each in reversed(entries) if each.outcome == Outcome.COMPLETED)
        entry = next((each for each in good if not _is_in_force(each, resource, entries[-1])), None)
    else:
        entry = next((each for each in entries if each.number == number), None)
    if entry is None:
        lacks = "no earlier spec that worked" if number is None else f"no entry {number}"
        raise CannotRollBack(f"the history has {lacks}; tandem history lists what it has")
    if not entry.has_spec:
        raise CannotRollBack(
            f"the spec of entry {entry.number} was not recorded; apply that file again instead"
        )
    restored = _restored(resource, entry)
    if errors := check(restored).errors:
        raise CannotRollBack(f"the spec of entry {entry.number} would be refused now: {errors[0]}")
    return Rollback(entry, restored)


def undo_warning(resource: Object) -> str | None:
    managers = " ".join(each.get("manager", "") for each in resource["metadata"].get("managedFields") or ())
    for tool, keys, when in _MANAGERS:
        is_marked = any(label(resource, key) or key in annotations(resource) for key in keys)
        if is_marked or (tool == "Argo CD" and "argocd-controller" in managers):
            return (
                f"{tool} manages this service, and may undo this {when}; revert the change at its source too"
            )
    return None


def _is_in_force(entry: Entry, resource: Object, last: Entry) -> bool:
    if not entry.has_spec:
        return entry is last
    restored = _restored(resource, entry)
    is_same_spec: bool = restored["spec"] == resource["spec"]
    return is_same_spec and restart_annotations(restored) == restart_annotations(resource)


def _restored(resource: Object, entry: Entry) -> Object:
    """Today's replica counts and `paused` stay, since the history does not follow those."""
    spec, today = msgspec.json.decode(entry.spec), resource["spec"]
    spec.pop("paused", None)
    spec |= {"paused": today["paused"]} if "paused" in today else {}
    spec |= {"decode": spec.get("decode", {})} if "decode" in today else {}
    for role in (role for role in names.ROLES if role in spec and role in today):
        if not (spec[role].get("autoscale") or today[role].get("autoscale")):
            spec[role].pop("replicas", None)
            spec[role] |= {"replicas": today[role]["replicas"]} if "replicas" in today[role] else {}
    kept = {key: value for key, value in annotations(resource).items() if key not in RESTART_KEYS}
    if entry.outcome == Outcome.COMPLETED and spec.get("rollout", {}).get("canary"):  # it has had its trial
        kept[names.PROMOTE_ANNOTATION] = canary_id(entry.revisions)
    metadata = resource["metadata"] | {"annotations": kept | entry.restarts}
    restored = resource | {"metadata": metadata, "spec": spec}
    # A spec that states no version would keep the one that runs now.
    if (service := check(restored).service) and service.engine_version != entry.engine_version:
        spec["engine"] = spec.get("engine", {}) | {"version": entry.engine_version}
    return restored
