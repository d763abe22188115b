"""A service's status, and the Events that its change calls for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Final, NamedTuple

from tandem.api import names
from tandem.api.service import Service
from tandem.plan.diagnosis import containers, diagnose_pod, diagnose_workload
from tandem.plan.exits import past_exits
from tandem.plan.finding import Finding, Level, lines_of
from tandem.plan.objects import (
    Object,
    condition,
    is_deleting,
    is_ready,
    label,
    name_of,
    revision_of,
    role_of,
    status_of,
    title,
)
from tandem.plan.offload import judge_offload
from tandem.plan.replicas import leaders
from tandem.plan.sight import Sight
from tandem.plan.transfer import Transfer, judge_transfer

MOST_LINES: Final = 8
MOST_WARNINGS: Final = 20


@dataclass(frozen=True)
class Observation:
    raw: Object  # the InferenceService
    service: Service | None  # None while its spec is invalid
    targets: Mapping[str, str] = field(default_factory=dict)  # revisions by role
    deployments: Sequence[Object] = ()
    pods: Sequence[Object] = ()
    pod_events: Sequence[Object] = ()
    sight: Sight = field(default_factory=Sight)
    room_soon: bool = False  # pods drain, or did so a moment ago
    obstacles: Sequence[Finding] = ()  # why the children are not as the spec asks
    warnings: Sequence[Finding] = ()


class Event(NamedTuple):
    type: str
    reason: str
    message: str


def next_status(seen: Observation, now: str) -> tuple[Object, list[Event]]:
    """Events follow from the old status and the new alone, so a restarted operator repeats none."""
    before = status_of(seen.raw)
    earlier = lines_of(before)
    generation = seen.raw["metadata"]["generation"]
    pods = [pod for pod in seen.pods if not is_deleting(pod)]
    ailments = {name_of(pod): diagnose_pod(pod, seen.pod_events, seen.sight, seen.room_soon) for pod in pods}
    every_pod, pods = pods, leaders(pods)  # from here on, a group counts as one
    well = [pod for pod in pods if ailments[name_of(pod)] is None]

    transfer = None
    if "prefill" in _roles(seen):
        prefills, decodes = ([name_of(pod) for pod in well if role_of(pod) == role] for role in names.ROLES)
        transfer = judge_transfer(prefills, decodes, seen.sight, earlier)
    findings = sorted(
        [
            *seen.obstacles,
            *filter(None, ailments.values()),
            *_workload_findings(seen),
            *_rollout_findings(seen, pods),
            *(transfer.unsettled if transfer else ()),
        ],
        key=lambda finding: finding.level,
    )
    warnings = [*seen.warnings]
    for pod in every_pod:
        warnings += _history(pod, seen, is_well=ailments[name_of(pod)] is None)
    del warnings[MOST_WARNINGS:]

    status: Object = {"observedGeneration": generation}
    status |= {key: before[key] for key in ("url", "engineType", "engineVersion") if key in before}
    if service := seen.service:
        status["url"] = names.url(service.name, service.namespace, service.spec.expose.port)
        # A spec that states no version keeps this one, so it must be one that was put to use.
        if not (seen.obstacles and "engineVersion" in before):
            status |= {"engineType": service.spec.engine.type, "engineVersion": service.engine_version}
    for role in _roles(seen):
        status[role] = _pool_status(seen, role, pods, well, rolled_out=not findings)
    if warnings:
        status["warnings"] = [warning.line(earlier) for warning in warnings]
    status["conditions"] = [
        {
            "type": kind,
            "status": value,
            "reason": causes[0].reason,
            "message": _message(causes, earlier),
            "observedGeneration": generation,
            "lastTransitionTime": _since(condition(seen.raw, kind), value, now),
        }
        for kind, value, causes in _conditions(seen, pods, findings, transfer)
    ]
    if seen.sight.pending and not seen.obstacles and _same_pods(before, status):
        # The operator has just started, and the old status knows more than it does.
        return before, []
    shown = [*findings[:MOST_LINES], *(transfer.findings[:MOST_LINES] if transfer else ()), *warnings]
    return status, list(dict.fromkeys(_events(seen.raw, status, shown, earlier)))


def _roles(seen: Observation) -> Sequence[str]:
    return seen.service.roles if seen.service else [r for r in names.ROLES if r in status_of(seen.raw)]


def _history(pod: Object, seen: Observation, is_well: bool) -> list[Finding]:
    """A pod's past restarts. What is on record stands while the pod is ill or its sidecar unheard."""
    member = seen.sight.member(name_of(pod))
    recorded = [
        line for line in status_of(seen.raw).get("warnings", ()) if line.startswith(f"{name_of(pod)}: ")
    ]
    if not is_well or (recorded and member is None and role_of(pod) != names.ROUTER):
        return [Finding(Level.PROGRESS, "Recorded", line) for line in recorded]
    return past_exits(pod, containers(pod), member)


def _workload_findings(seen: Observation) -> Iterator[Finding]:
    for deployment in sorted(seen.deployments, key=name_of):
        state = status_of(deployment)
        if refusal := diagnose_workload(deployment):
            # Draining pods still count against a quota.
            waits = seen.room_soon and refusal.reason == "QuotaExceeded"
            yield replace(refusal, level=Level.TROUBLE) if waits else refusal
        elif role_of(deployment) == names.ROUTER and (
            state.get("observedGeneration") != deployment["metadata"]["generation"]
            or state.get("updatedReplicas", 0) != state.get("replicas", 0)
        ):
            yield Finding(Level.PROGRESS, "RollingOut", f"{title(deployment)}: rolling out")


def _rollout_findings(seen: Observation, pods: Sequence[Object]) -> Iterator[Finding]:
    if not seen.service:
        return
    wanted: dict[str, int] = {role: seen.service.pool(role).replicas for role in seen.service.roles}
    wanted[names.ROUTER] = seen.service.spec.router.replicas
    for role in (*names.ROLES, names.ROUTER):
        own = [pod for pod in pods if role_of(pod) == role]
        old = sum(role != names.ROUTER and revision_of(pod) != seen.targets.get(role) for pod in own)
        if old:
            yield Finding(Level.PROGRESS, "RollingOut", f"{role}: pods of an old revision are left: {old}")
        if len(own) - old != wanted.get(role, 0):
            headline = f"{role}: has {len(own) - old} pods, and the spec asks for {wanted.get(role, 0)}"
            yield Finding(Level.PROGRESS, "Scaling", headline)


def _pool_status(
    seen: Observation, role: str, pods: Sequence[Object], well: Sequence[Object], rolled_out: bool
) -> Object:
    before = status_of(seen.raw).get(role) or {}
    target = seen.targets.get(role) or before.get("targetRevision")
    own = [pod for pod in pods if role_of(pod) == role]
    pool = {
        "replicas": len(own),
        "ready": sum(role_of(pod) == role for pod in well),
        "updated": sum(revision_of(pod) == target for pod in own),
        "currentRevision": target if rolled_out else before.get("currentRevision"),
        "targetRevision": target,
        "selector": names.selector(name_of(seen.raw), role),
    }
    if any(label(pod, names.REPLICA_LABEL) for pod in own):  # an HPA counts these pods as replicas
        pool["selector"] = f"{pool['selector']},{names.RANK_LABEL}=0"
    return {key: value for key, value in pool.items() if value is not None}


def _conditions(
    seen: Observation, pods: Sequence[Object], findings: Sequence[Finding], transfer: Transfer | None
) -> Iterator[tuple[str, str, Sequence[Finding]]]:
    def plain(reason: str, text: str) -> list[Finding]:
        return [Finding(Level.PROGRESS, reason, text)]

    decodes = [name_of(pod) for pod in pods if role_of(pod) == "decode" and is_ready(pod)]
    if not decodes or not seen.sight.each_uses_one_of(decodes):
        yield "Available", "False", plain("NoEngine", "no decode engine takes requests")
    elif not any(role_of(pod) == names.ROUTER and is_ready(pod) for pod in pods):
        yield "Available", "False", plain("NoRouter", "no router is ready")
    else:
        yield "Available", "True", plain("Serving", "requests are answered")

    if not findings:
        yield "Ready", "True", plain("Ready", "the spec is rolled out and every replica is healthy")
    else:
        yield "Ready", "False", findings
        if stuck := [finding for finding in findings if finding.level == Level.STUCK]:
            yield "Stalled", "True", stuck
        elif not any(finding.reason == "Paused" for finding in findings):
            yield "Reconciling", "True", findings
    if transfer:
        yield "KVTransfer", transfer.status, transfer.findings
    if offload := judge_offload(seen.raw, seen.service, pods, seen.sight):
        yield "KVOffload", *offload


def _message(findings: Sequence[Finding], earlier: Sequence[str]) -> str:
    lines = [finding.line(earlier) for finding in findings[:MOST_LINES]]
    if len(findings) > MOST_LINES:
        lines.append(f"and {len(findings) - MOST_LINES} more")
    return "\n".join(lines)


def _since(before: Object, value: str, now: str) -> str:
    return str(before.get("lastTransitionTime", now)) if before.get("status") == value else now


def _same_pods(before: Object, after: Object) -> bool:
    """Whether nothing has changed that can be told without the routers."""

    def outline(status: Object) -> tuple[object, ...]:
        pools = [status.get(role) or {} for role in names.ROLES]
        return status.get("observedGeneration"), [(p.get("replicas"), p.get("targetRevision")) for p in pools]

    return outline(before) == outline(after)


def _events(raw: Object, status: Object, shown: Sequence[Finding], earlier: Sequence[str]) -> Iterator[Event]:
    for role in names.ROLES:
        target = (status.get(role) or {}).get("targetRevision")
        if target and target != (status_of(raw).get(role) or {}).get("targetRevision"):
            yield Event("Normal", "NewRevision", f"{role}: the spec asks for revision {target}")
    for finding in shown:
        if finding.level != Level.PROGRESS and (line := finding.line(earlier)) not in earlier:
            yield Event("Warning", finding.reason, line)
    for kind, reason in (("KVTransfer", "KVTransferProven"), ("Ready", "Ready")):
        now = condition({"status": status}, kind)
        if now.get("status") == "True" and condition(raw, kind).get("status") != "True":
            yield Event("Normal", reason, now["message"])
