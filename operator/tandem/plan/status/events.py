"""Kubernetes Events. They follow from the stored status and the new one, so a restart repeats none."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tandem.api import names
from tandem.api.status import CanaryPhase, ConditionType, Status
from tandem.kube.objects import Object, title
from tandem.plan.observe import reasons
from tandem.plan.observe.finding import Finding, Level


class Event(NamedTuple):
    type: str
    reason: str
    message: str


def repaired(child: Object) -> Event:
    return Event("Normal", reasons.REPAIRED, f"{title(child)} had been edited, and was put back")


def status_events(before: Status, after: Status, shown: Sequence[Finding]) -> Iterator[Event]:
    """`shown` are the findings that have a line in the new status."""
    for role in names.ROLES:
        old, new = before.pool(role), after.pool(role)
        if new.target_revision and new.target_revision != old.target_revision:
            message = f"{role}: the spec asks for revision {new.target_revision}"
            yield Event("Normal", reasons.NEW_REVISION, message)
        if None not in (old.desired, new.desired) and old.desired != new.desired:
            yield Event("Normal", reasons.SCALED, f"{role}: from {old.desired} to {new.desired} replicas")
    if (promotion := _promotion(after)) and promotion != _promotion(before):
        yield Event("Normal", reasons.PROMOTED, f"the canary is promoted: {promotion}")
    earlier = before.lines
    for finding in shown:
        if finding.level != Level.PROGRESS and (line := finding.line(earlier)) not in earlier:
            yield Event("Warning", finding.reason, line)
    for kind, reason in (
        (ConditionType.KV_TRANSFER, reasons.KV_TRANSFER_PROVEN),
        (ConditionType.READY, reasons.READY),
    ):
        if after.condition(kind).is_true and not before.condition(kind).is_true:
            yield Event("Normal", reason, after.condition(kind).message or "")


def _promotion(status: Status) -> str | None:
    canary = status.rollout.canary if status.rollout else None
    return canary.message if canary and canary.phase == CanaryPhase.PROMOTED else None
