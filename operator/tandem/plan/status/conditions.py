"""The conditions in a service's status. docs/reference/status.md says what each means."""

from collections.abc import Iterator, Sequence
from typing import Final

from tandem.api import names
from tandem.api.service import Service
from tandem.api.status import Condition, ConditionStatus, ConditionType
from tandem.engines.catalog import needs_prefill
from tandem.kube.objects import Object, is_ready, name_of, role_of
from tandem.plan.observe import reasons
from tandem.plan.observe.finding import Finding, Level
from tandem.plan.observe.kv_transfer import proven_engines
from tandem.plan.observe.replicas import leaders
from tandem.plan.observe.routers import RouterReports
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.readiness import Readiness
from tandem.plan.rollout.target import pool_size
from tandem.render.shared import scale_to_zero_roles
from tandem.state import decode_can_serve

MAX_LINES: Final = 8
_HOLDS: Final = (reasons.AWAITING_PROMOTION, reasons.TOO_LITTLE_TRAFFIC)  # the operator has nothing to do


def conditions(snapshot: Snapshot, readiness: Readiness, findings: Sequence[Finding]) -> Iterator[Condition]:
    """`findings` keep the service from being Ready, and come gravest first."""
    earlier = snapshot.status.lines

    def condition(kind: str, value: ConditionStatus, causes: Sequence[Finding]) -> Condition:
        lines = [finding.line(earlier) for finding in causes[:MAX_LINES]]
        if len(causes) > MAX_LINES:
            lines.append(f"and {len(causes) - MAX_LINES} more")
        old = snapshot.status.condition(kind)
        return Condition(
            type=kind,
            status=value,
            reason=causes[0].reason,
            message="\n".join(lines),
            observed_generation=snapshot.generation,
            last_transition_time=(old.status == value and old.last_transition_time) or snapshot.timestamp,
        )

    pods = leaders(readiness.pods)
    stuck = [finding for finding in findings if finding.level == Level.STUCK]
    available, reason, text = _availability(snapshot, readiness, is_stuck=bool(stuck))
    yield condition(ConditionType.AVAILABLE, available, [Finding(Level.PROGRESS, reason, text)])

    if not findings:
        done = Finding(Level.PROGRESS, reasons.READY, "the spec is rolled out and every replica is healthy")
        yield condition(ConditionType.READY, "True", [done])
    else:
        yield condition(ConditionType.READY, "False", findings)
        if stuck:
            yield condition(ConditionType.STALLED, "True", stuck)
        elif findings[0].reason not in _HOLDS and not any(each.reason == reasons.PAUSED for each in findings):
            yield condition(ConditionType.RECONCILING, "True", findings)

    if transfer := readiness.transfer:
        yield condition(ConditionType.KV_TRANSFER, transfer.status, transfer.findings)

    if not snapshot.accepted:  # a refused spec changes nothing that runs
        kept = (each for each in snapshot.status.conditions if each.type == ConditionType.KV_OFFLOAD)
        yield from (each.model_copy(update={"observed_generation": snapshot.generation}) for each in kept)
    elif offload := offload_state(snapshot.service, pods, snapshot.reports):
        yield condition(ConditionType.KV_OFFLOAD, *offload)


def offload_state(
    service: Service, pods: Sequence[Object], reports: RouterReports
) -> tuple[ConditionStatus, list[Finding]] | None:
    """Whether engines have stored blocks in their offload tier, with one line per pool that has a tier."""
    stored, idle = [], []
    for role in filter(service.offload, service.roles):
        members = (reports.member(name_of(pod)) for pod in pods if role_of(pod) == role)
        if any(member and member.offloaded_bytes for member in members):
            headline = f"{role}: blocks are stored in the offload tier"
            stored.append(Finding(Level.PROGRESS, reasons.STORED, headline))
        else:
            headline = f"{role}: no engine has reported a stored block, which takes a prompt longer than one"
            idle.append(Finding(Level.PROGRESS, reasons.NOTHING_STORED, headline))
    return ("Unknown" if idle else "True", idle + stored) if idle or stored else None


def _availability(
    snapshot: Snapshot, readiness: Readiness, is_stuck: bool
) -> tuple[ConditionStatus, str, str]:
    """Whether a request sent now would be answered, with the reason and the message."""
    service, reports = snapshot.accepted, snapshot.reports
    prefills, decodes, routers = (
        [name_of(pod) for pod in leaders(snapshot.pods) if role_of(pod) == role and is_ready(pod)]
        for role in (*names.ROLES, names.ROUTER)
    )
    if readiness.refuses_all_keys:
        return "False", reasons.NO_API_KEY, "the routers have no usable key, and answer 401"
    if reports.serve_another:
        return "False", reasons.NO_ROUTER, "the routers were made for another service"
    if reports.pending and not snapshot.status.condition(ConditionType.AVAILABLE).is_true and decodes:
        return "False", reasons.NO_ROUTER, "no router has reported yet"
    proven = proven_engines(prefills, decodes, reports)

    def can_serve(decode: str) -> bool:
        if member := reports.member(decode):
            return decode_can_serve(member.needs_prefill, has_prefill=decode in proven)
        return decode_can_serve(bool(service and needs_prefill(service)), has_prefill=bool(prefills))

    serving = list(filter(can_serve, decodes))
    if serving and reports.each_uses_one_of(serving):
        if not routers:
            return "False", reasons.NO_ROUTER, "no router is ready"
        return "True", reasons.SERVING, "requests are answered"
    if routers and service and not service.spec.paused and (roles := scale_to_zero_roles(service)):
        if any(not pool_size(service, snapshot.status, role) for role in roles):
            return "True", reasons.SCALED_TO_ZERO, "a request is held, and wakes the service"
        earlier = snapshot.status.condition(ConditionType.AVAILABLE).reason
        if earlier in (reasons.SCALED_TO_ZERO, reasons.WAKING) and not is_stuck:
            return "True", reasons.WAKING, "requests are held until an engine has loaded"
    if decodes and not serving:
        message = "this engine cannot serve without a prefill engine, and no pair is proven"
        return "False", reasons.NO_PAIR, message
    return "False", reasons.NO_ENGINE, "no decode engine takes requests"
