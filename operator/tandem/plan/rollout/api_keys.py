"""Which API keys are in force while revisions differ in `expose.apiKeySecret`.

A sidecar checks keys against the Secret that it was frozen with, but routers follow the latest spec. So that
neither refuses the other:

- Routers mount the Secrets of the live revisions, and a new revision those of the revisions before it. Of
  any two revisions, the later can therefore both call the earlier and accept its calls.
- The settings name each revision's key file, and only named files count. Emptying that list ends the old
  keys, and restarts no engine.
- The list is emptied once no engine pod, router pod or possible rollback needs another Secret.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tandem.api import names
from tandem.kube.objects import identity, is_deleting, role_of
from tandem.plan.observe.nodes import is_overdue
from tandem.plan.observe.replicas import WORKLOADS, is_rolling_out
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.count_pods import pool_revision
from tandem.plan.rollout.counts import PoolRevision
from tandem.plan.rollout.target import RolloutTarget
from tandem.render.api_keys import KeySecret, secret_of_pod, secret_of_spec
from tandem.render.shared import router_pod, stored_settings


@dataclass(frozen=True)
class KeyTransition:
    """Empty while all revisions use the spec's Secret."""

    files: Mapping[str, str] = field(default_factory=dict)  # `keyFiles` in the settings
    other_secrets: Sequence[KeySecret] = ()  # in force beside the spec's, and mounted by the routers
    routers_are_behind: bool = False  # some router may not have these yet


def key_transition(
    snapshot: Snapshot, rollout: RolloutTarget, secrets: Mapping[PoolRevision, KeySecret | None]
) -> KeyTransition:
    """`secrets` has the Secret of each revision that is stored, is the spec's, or has a workload."""
    own, stored = secret_of_spec(snapshot.service), stored_settings(snapshot.children).key_files
    pods = [pod for pod in snapshot.pods if not is_overdue(pod, snapshot.now)]
    engines = {pool_revision(pod) for pod in pods if role_of(pod) in names.ROLES}
    workloads = {pool_revision(child) for child in snapshot.children if child["kind"] in WORKLOADS}
    live = engines | workloads | rollout.revisions
    last_good = {PoolRevision(*pool) for pool in rollout.last_good.items()}
    spec = {PoolRevision(*pool) for pool in rollout.spec_revisions.items()}

    # At zero replicas a rollback can stay possible for ever, and old keys must not.
    may_roll_back = stored and rollout.can_roll_back and rollout.pools["decode"].replicas
    needed = live | last_good if may_roll_back else live
    engines_differ = any(secrets.get(pool, own) != own for pool in needed)
    if not (engines_differ or stored):
        return KeyTransition()
    are_rolling = _routers_are_rolling(snapshot)
    old_routers_remain = are_rolling or any(role_of(pod) == names.ROUTER and is_deleting(pod) for pod in pods)
    if not (engines_differ or old_routers_remain):
        return KeyTransition()

    # An old router sends its own key to revisions that it does not know, so that key must stay in force.
    files = dict(stored) if old_routers_remain else {}
    for pool in (live | last_good | spec) & secrets.keys():
        files[pool.revision] = secret.file if (secret := secrets[pool]) else ""
    files = dict(sorted(files.items()))
    others = {each for each in secrets.values() if each and each != own and each.file in files.values()}
    return KeyTransition(files, sorted(others), routers_are_behind=are_rolling or files != stored)


def _routers_are_rolling(snapshot: Snapshot) -> bool:
    """Whether their Deployment is rolling out, or is about to for another Secret."""
    service = snapshot.service
    deployment = "Deployment", names.router(service.name)
    wanted = secret_of_pod(router_pod(service, snapshot.image), None)
    return any(is_rolling_out(each) for each in snapshot.workloads if identity(each) == deployment) or any(
        secret_of_pod(each["spec"]["template"], None) != wanted
        for each in snapshot.children
        if identity(each) == deployment
    )
