"""Writes down what has been observed and decided as a service's status. It decides nothing itself."""

from collections.abc import Mapping, Sequence
from typing import Final

from tandem.api import names
from tandem.api.status import PoolStatus, Restart, Status
from tandem.kube.objects import name_of, revision_of, role_of
from tandem.plan.observe.acceptance import is_unchanged, spec_digest
from tandem.plan.observe.finding import Finding
from tandem.plan.observe.replicas import group_of, leaders
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.children import Plan
from tandem.plan.rollout.readiness import Readiness
from tandem.plan.rollout.verdict import RolloutVerdict
from tandem.plan.status.conditions import MAX_LINES, conditions
from tandem.plan.status.events import Event, status_events
from tandem.plan.status.warnings import restart_warnings, service_warnings

MAX_WARNINGS: Final = 20


def build_status(
    snapshot: Snapshot,
    plan: Plan | None,
    readiness: Readiness,
    verdict: RolloutVerdict,
    sizes: Mapping[str, int | None],
    write_warnings: Sequence[Finding],
) -> tuple[Status, list[Event]]:
    before, service, transfer = snapshot.status, snapshot.accepted, readiness.transfer
    earlier = before.lines
    findings = sorted([*verdict.causes, *readiness.findings, *verdict.notes], key=lambda each: each.level)
    general = [*service_warnings(snapshot, plan, readiness), *write_warnings][:MAX_WARNINGS]
    restarts = list(restart_warnings(snapshot, readiness))[: MAX_WARNINGS - len(general)]
    warnings = [*general, *(finding for _, finding in restarts)]
    pools = {
        role: _pool_status(snapshot, plan, readiness, role, sizes[role], verdict.last_good.get(role))
        for role in names.ROLES
        # A removed pool stays on record for as long as a rollback may bring it back.
        if role in (service.roles if service else before.roles) or role in verdict.last_good
    }
    engine_type, engine_version = verdict.engine
    status = Status(
        observed_generation=snapshot.generation,
        accepted_spec=_accepted_spec(snapshot, readiness),
        url=names.url(service.name, service.namespace, service.spec.expose.port) if service else before.url,
        engine_type=engine_type,
        engine_version=engine_version,
        prefill=pools.get("prefill"),
        decode=pools.get("decode"),
        rollout=verdict.record,
        kv_proof=transfer.proof if transfer else None,
        restarts=[Restart(pod=pod, message=finding.line(earlier)) for pod, finding in restarts],
        warnings=[finding.line(earlier) for finding in warnings],
        conditions=list(conditions(snapshot, readiness, findings)),
    )
    if snapshot.reports.pending and not readiness.is_blocked and _outline(before) == _outline(status):
        # The operator has just started, and the stored status knows more than it does.
        return before, []
    shown = [*findings[:MAX_LINES], *(transfer.findings[:MAX_LINES] if transfer else ()), *warnings]
    return status, list(dict.fromkeys(status_events(before, status, shown)))


def _accepted_spec(snapshot: Snapshot, readiness: Readiness) -> str | None:
    """A spec that passes the checks but is held up does not replace the one that runs."""
    service, before = snapshot.accepted, snapshot.status
    if service and (not readiness.is_blocked or is_unchanged(snapshot.resource, service, before)):
        return spec_digest(service)
    return before.accepted_spec


def _pool_status(
    snapshot: Snapshot, plan: Plan | None, readiness: Readiness, role: str, size: int | None, good: str | None
) -> PoolStatus:
    target = plan.rollout.spec_revisions.get(role) if plan else snapshot.status.pool(role).target_revision
    own = [pod for pod in leaders(readiness.pods) if role_of(pod) == role]
    selector = names.selector(name_of(snapshot.resource), role)
    if any(group_of(pod) for pod in own):  # an HPA counts these pods as replicas
        selector += f",{names.RANK_LABEL}=0"
    return PoolStatus(
        desired=size,
        replicas=len(own),
        ready=sum(role_of(pod) == role for pod in readiness.healthy),
        updated=sum(revision_of(pod) == target for pod in own),
        current_revision=good,
        target_revision=target,
        selector=selector,
    )


def _outline(status: Status) -> tuple[object, ...]:
    """What can be told without the routers."""
    pools = [(status.pool(role).replicas, status.pool(role).target_revision) for role in status.roles]
    return status.observed_generation, status.roles, pools
