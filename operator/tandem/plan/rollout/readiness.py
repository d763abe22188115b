"""What keeps a service from being Ready. The rollout's verdict and the status both rest on it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tandem.api import names
from tandem.kube.objects import Object, is_deleting, name_of, revision_of, role_of, title
from tandem.plan.observe import reasons
from tandem.plan.observe.adapters import adapters_behind
from tandem.plan.observe.diagnosis import diagnose_pod, diagnose_workload, is_over_quota
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.kv_transfer import TransferState, transfer_state
from tandem.plan.observe.nodes import is_lost, lost_finding
from tandem.plan.observe.replicas import is_rolling_out, leaders
from tandem.plan.observe.router_faults import no_usable_key
from tandem.plan.observe.router_roll import routers_keep_ready
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.children import Plan
from tandem.plan.rollout.count_pods import pool_revision
from tandem.plan.rollout.spares import without_spares


@dataclass(frozen=True)
class Readiness:
    pods: Sequence[Object]  # less spares, and those that are being deleted
    pod_findings: Mapping[str, Finding]  # by pod name; a healthy pod has none
    healthy: Sequence[Object]  # one pod for each healthy replica
    transfer: TransferState | None  # None without a prefill pool
    is_blocked: bool  # the plan is not being applied
    findings: Sequence[Finding]  # empty for a service that is Ready
    lost: Sequence[Finding]  # of pods that are no longer waited for, and so have no other finding
    refuses_all_keys: bool  # a router has no key in force


def assess_readiness(snapshot: Snapshot, plan: Plan | None, blockers: Sequence[Finding]) -> Readiness:
    # A rollout that has not stalled frees capacity by itself.
    capacity_freeing = snapshot.capacity_freeing or bool(plan and plan.old and not plan.stall)
    pods = [pod for pod in without_spares(snapshot, plan.spares if plan else ()).pods if not is_deleting(pod)]
    pod_findings = {
        name_of(pod): finding for pod in pods if (finding := diagnose_pod(pod, snapshot, capacity_freeing))
    }
    healthy = [pod for pod in leaders(pods) if name_of(pod) not in pod_findings]
    transfer = _transfer(snapshot, plan, healthy)
    lost = _lost(snapshot, pods)
    no_key = no_usable_key(snapshot)
    settled = {names.ROUTER} if routers_keep_ready(snapshot, healthy) else set()
    findings = [
        *blockers,
        *([no_key] if no_key else ()),
        *(finding for role, finding in lost if _is_short(role, snapshot, plan, healthy)),
        *_pod_findings(pods, pod_findings, settled),
        *_workload_findings(snapshot, capacity_freeing, _roles_with_a_successor(plan), settled),
        *(_count_findings(snapshot, plan, leaders(pods), settled) if plan else ()),
        *(adapters_behind(snapshot, healthy) if plan else ()),
        *(transfer.unsettled if transfer else ()),
    ]
    return Readiness(
        pods,
        pod_findings,
        healthy,
        transfer,
        is_blocked=bool(blockers),
        findings=findings,
        lost=[finding for _, finding in lost],
        refuses_all_keys=bool(no_key) and not (plan and plan.keys.other_secrets),
    )


def _lost(snapshot: Snapshot, counted: Sequence[Object]) -> list[tuple[str, Finding]]:
    """Each with its pod's role."""
    known = {name_of(pod) for pod in counted}
    return [
        (role_of(pod), lost_finding(pod, snapshot.nodes))
        for pod in snapshot.pods
        if name_of(pod) not in known and is_lost(pod, snapshot.nodes, snapshot.now)
    ]


def _is_short(role: str, snapshot: Snapshot, plan: Plan | None, healthy: Sequence[Object]) -> bool:
    wanted = snapshot.status.pool(role).desired or 0
    if plan:
        sizes = {name: target.replicas for name, target in plan.rollout.pools.items()}
        wanted = (sizes | {names.ROUTER: snapshot.service.spec.router.replicas}).get(role, 0)
    return sum(role_of(pod) == role for pod in healthy) < wanted


def _transfer(snapshot: Snapshot, plan: Plan | None, healthy: Sequence[Object]) -> TransferState | None:
    if not ("prefill" in plan.rollout.pools if plan else snapshot.status.prefill):
        return None
    # While a prefill pool is being added, the old decode pods take no hand-offs.
    alone = {rev.id for rev in plan.revisions if not rev.kv_key} if plan else set()
    paired = [pod for pod in healthy if pool_revision(pod) not in alone]
    prefills, decodes = ([name_of(pod) for pod in paired if role_of(pod) == role] for role in names.ROLES)
    return transfer_state(prefills, decodes, snapshot.reports, snapshot.status.kv_proof)


def _roles_with_a_successor(plan: Plan | None) -> set[str]:
    """Their one replica is all there, so what their workloads lack is only its successor."""
    return {each.role for each in plan.last_replicas if each.spare} if plan else set()


def _pod_findings(
    pods: Sequence[Object], found: Mapping[str, Finding], settled: set[str]
) -> Iterator[Finding]:
    """Of the `settled` roles, only trouble is told."""
    for pod in pods:
        finding = found.get(name_of(pod))
        if finding and not (role_of(pod) in settled and finding.level == Level.PROGRESS):
            yield finding


def _workload_findings(
    snapshot: Snapshot, capacity_freeing: bool, whole: set[str], settled: set[str]
) -> Iterator[Finding]:
    for workload in sorted(snapshot.workloads, key=name_of):
        if role_of(workload) in whole:
            continue
        if refusal := diagnose_workload(workload):
            # Draining pods still count against a quota.
            waits = capacity_freeing and is_over_quota(workload)
            yield replace(refusal, level=Level.TROUBLE) if waits else refusal
        elif role_of(workload) == names.ROUTER and names.ROUTER not in settled and is_rolling_out(workload):
            yield Finding(Level.PROGRESS, reasons.ROLLING_OUT, f"{title(workload)}: rolling out")


def _count_findings(
    snapshot: Snapshot, plan: Plan, pods: Sequence[Object], settled: set[str]
) -> Iterator[Finding]:
    targets = plan.rollout.pools
    wanted = {role: snapshot.autoscaled.get(role, target.replicas) for role, target in targets.items()}
    wanted[names.ROUTER] = snapshot.service.spec.router.replicas
    hashes = {role: target.revision for role, target in targets.items()}
    rollout = plan.rollout
    # A canary has a finding of its own.
    split = [
        role for role in names.ROLES if rollout.canary and hashes.get(role) != rollout.last_good.get(role)
    ]
    for role in (role for role in (*names.ROLES, names.ROUTER) if role not in split):
        own = [pod for pod in pods if role_of(pod) == role]
        old = sum(role != names.ROUTER and revision_of(pod) != hashes.get(role) for pod in own)
        if old:
            headline = f"{role}: pods of an old revision are left: {old}"
            yield Finding(Level.PROGRESS, reasons.ROLLING_OUT, headline)
        if role not in settled and len(own) - old != wanted.get(role, 0):
            source = "its load" if role in snapshot.autoscaled else "the spec"
            headline = f"{role}: has {len(own) - old} pods, and {source} asks for {wanted.get(role, 0)}"
            yield Finding(Level.PROGRESS, reasons.SCALING, headline)
