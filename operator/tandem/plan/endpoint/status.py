"""An endpoint's status. A service that is broken is that service's trouble, and leaves the endpoint Ready."""

from collections.abc import Iterator, Sequence
from typing import Final

from tandem.api import names
from tandem.api.endpoint import EndpointStatus
from tandem.api.status import Condition, ConditionStatus, ConditionType
from tandem.kube.objects import Object, is_deleting, is_observed, is_ready, status_of
from tandem.plan.endpoint.table import Table
from tandem.plan.observe import reasons
from tandem.plan.observe.diagnosis import diagnose_pod, diagnose_workload
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.status.warnings import route_warnings

_MAX_LINES: Final = 8


def endpoint_status(
    snapshot: Snapshot,
    table: Table | None,
    blockers: Sequence[Finding],
    unwatched: Sequence[str],
    write_warnings: Sequence[Finding],
) -> EndpointStatus:
    """`snapshot` has the endpoint's own children and pods. `table` is None if it has not been applied."""
    before, front = EndpointStatus.of(snapshot.resource), snapshot.accepted
    findings = sorted(blockers or _pod_findings(snapshot), key=lambda each: each.level)
    lines = (each.line() for each in (*route_warnings(snapshot.children), *write_warnings))
    warnings = [*map(str, snapshot.warnings), *lines]
    changes: Object = {
        "observed_generation": snapshot.generation,
        "conditions": list(_conditions(snapshot, before, findings)),
        "warnings": warnings,
    }
    if front and table:
        changes |= {
            "url": names.url(front.name, front.namespace, front.spec.expose.port),
            "services": len(table.services),
            "models": table.models,
            "conflicts": table.conflicts,
            "warnings": [*warnings, *_table_warnings(table, unwatched)],
        }
    return before.model_copy(update=changes)


def _table_warnings(table: Table, unwatched: Sequence[str]) -> Iterator[str]:
    for each in table.conflicts[:_MAX_LINES]:
        yield f"{each.refused} cannot serve {each.model}: {each.kept_by} had that name first; rename one"
    if unwatched:
        yield f"spec.namespaces: the operator does not watch {', '.join(unwatched)}; see watchNamespaces"
    if table.left_out:
        yield f"too many names: the newest {table.left_out} services are left out; use another endpoint"
    elif not table.models:
        yield "no InferenceService matches; check spec.selector and spec.namespaces"


def _pod_findings(snapshot: Snapshot) -> Iterator[Finding]:
    pods = [pod for pod in snapshot.pods if not is_deleting(pod)]
    yield from filter(None, (diagnose_pod(pod, snapshot) for pod in pods if not is_ready(pod)))
    yield from filter(None, map(diagnose_workload, snapshot.workloads))
    if not (snapshot.workloads and all(map(_is_rolled_out, snapshot.workloads))):
        yield Finding(Level.PROGRESS, reasons.STARTING, "its pods are starting")


def _is_rolled_out(deployment: Object) -> bool:
    status, wanted = status_of(deployment), deployment["spec"]["replicas"]
    counts = {status.get(key, 0) for key in ("replicas", "updatedReplicas", "availableReplicas")}
    return is_observed(deployment) and counts == {wanted}


def _conditions(
    snapshot: Snapshot, before: EndpointStatus, findings: Sequence[Finding]
) -> Iterator[Condition]:
    earlier = {each.type: each for each in before.conditions}
    lines = [line for each in before.conditions for line in (each.message or "").splitlines()]
    message = "\n".join(each.line(lines) for each in findings[:_MAX_LINES]) or "it passes requests on"

    def condition(kind: str, status: ConditionStatus) -> Condition:
        last = earlier.get(kind)
        return Condition(
            type=kind,
            status=status,
            reason=findings[0].reason if findings else reasons.READY,
            message=message,
            last_transition_time=last.last_transition_time
            if last and last.status == status
            else snapshot.timestamp,
            observed_generation=snapshot.generation,
        )

    yield condition(ConditionType.READY, "False" if findings else "True")
    if findings:
        is_stuck = findings[0].level == Level.STUCK
        yield condition(ConditionType.STALLED if is_stuck else ConditionType.RECONCILING, "True")
